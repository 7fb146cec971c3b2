"""Run folders and bundles: their files, manifests and versions. Nothing here imports PyTorch."""

__all__: list[str] = []
