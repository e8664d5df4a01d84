"""Estimates a run's time and disk space without running it."""
