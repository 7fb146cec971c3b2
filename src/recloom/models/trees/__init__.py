"""Boosted trees, which the default model blends with its network when there are few rows."""
