"""The `ekd` command. A command's module parses, calls `api` and prints; deferred imports keep `--help` fast."""
