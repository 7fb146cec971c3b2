"""The built-in hooks. Only those that change together share a file."""
