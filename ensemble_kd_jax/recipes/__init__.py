"""Functions that turn a config into stages."""
