"""The kinds of label. `catalog.py` lists them, and `base.py` says what each must do.

Only `objective.py` imports PyTorch as it loads, so that a config can be read without it.
"""

__all__: list[str] = []
