"""The modules that look ids up, and their place in autograd."""
