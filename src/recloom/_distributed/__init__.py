"""The one wrapper of `torch.distributed`."""
