"""The engine: content-addressed stages, their work directory, and the local and Slurm runners."""
