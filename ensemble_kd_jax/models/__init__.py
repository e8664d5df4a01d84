"""Saved models, and ensembles of them."""
