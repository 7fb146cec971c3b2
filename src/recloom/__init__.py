"""Recloom trains ranking and click-through models with large embedding tables.

Each part is its own package (`recloom.embedding`, `recloom.metrics`, `recloom.train`), so that
importing this one costs nothing.
"""

__version__ = "0.1.0"
