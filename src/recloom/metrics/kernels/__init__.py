"""The loops over rows: `reference` in plain PyTorch for any device, and the rest for the CPU."""
