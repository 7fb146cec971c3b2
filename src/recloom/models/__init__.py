"""Ranking models. Each maps (dense numbers, sparse batch) to `[batch, tasks]` logits."""

from recloom.models.dcn import DCNv2
from recloom.models.deepfm import DeepFM
from recloom.models.din import DIN
from recloom.models.dlrm import DLRM
from recloom.models.logistic import LogisticRegression
from recloom.models.multitask import PLE, MMoE, SharedBottom

__all__ = ["DIN", "DLRM", "PLE", "DCNv2", "DeepFM", "LogisticRegression", "MMoE", "SharedBottom"]
