"""The one training loop, with its compiled step, checkpoints and validation."""
