"""Code that only a CPU needs: its kernels, its allocator, a client for each core, and executable eviction."""
