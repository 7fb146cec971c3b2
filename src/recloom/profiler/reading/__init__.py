"""From trace files to where their time went. None of this imports PyTorch."""
