"""Retrieval models. `catalog.py` lists them."""
