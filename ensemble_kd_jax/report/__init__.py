"""The conclusion, tables and HTML page of a run, built from its finished stages."""
