"""Atomic writes, versioned records, digests, and local copies of gs:// objects."""
