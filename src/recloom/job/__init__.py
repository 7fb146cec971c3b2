"""From a config to a trained model in a run folder, and from that folder to scores.

The command line is this package's only user. It imports the modules one by one, so that a mistake
in a config is reported without waiting for PyTorch to load.
"""

__all__: list[str] = []
