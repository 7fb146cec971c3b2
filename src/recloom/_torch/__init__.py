"""What several packages need of PyTorch beyond its everyday interface."""
