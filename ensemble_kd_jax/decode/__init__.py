"""Beam search, and the host code that feeds it."""
