"""Teachers from the transformers library. Only the worker process imports PyTorch."""
