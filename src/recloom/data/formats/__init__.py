"""The kinds of file. `catalog.py` lists them, and `base.py` says what each must do."""
