"""The server of `recloom serve`."""
