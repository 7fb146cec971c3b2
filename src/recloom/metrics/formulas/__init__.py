"""The built-in metrics, by the state that they need. `catalog` finds them by name."""
