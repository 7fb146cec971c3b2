"""The roles of columns. `catalog.py` lists them, and `base.py` says what each must do."""
