"""Finds noisy training pairs, with rules and with models that are learned from the corpus itself."""
