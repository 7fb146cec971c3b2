"""The sparse optimizers. Each is a row rule and its settings."""
