"""The built-in hooks, one to a file."""
