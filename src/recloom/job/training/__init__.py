"""From a config to the best model in a run folder. `job.py` is where to begin."""
