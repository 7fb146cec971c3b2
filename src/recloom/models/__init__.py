"""Ranking models. Each maps (dense numbers, sparse batch) to `[batch, tasks]` logits."""

from recloom.models.dcn import DCNv2
from recloom.models.dlrm import DLRM

__all__ = ["DLRM", "DCNv2"]
