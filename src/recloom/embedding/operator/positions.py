"""A learned weight for each place in a feature's bags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from recloom.embedding.operator.sparse_batch import SparseBatch
from recloom.errors import suggest, whole_number


class PositionWeights(nn.Module):
    """`weight` has the places of one feature after another's. Ids past the last place share it."""

    def __init__(self, features: Sequence[str], lengths: Mapping[str, int]) -> None:
        super().__init__()
        self._spans: dict[str, tuple[int, int]] = {}
        end = 0
        for name, length in lengths.items():
            if name not in features:
                raise ValueError(f"There is no feature {name!r}. {suggest(str(name), features)}")
            start, end = end, end + whole_number(f"position_weights[{name!r}]", length)
            self._spans[name] = start, end
        # The other features read one more entry, which is always 1.
        self._by_feature = [self._spans.get(name, (end, end + 1)) for name in features]
        self.weight = nn.Parameter(torch.ones(end))

    def __getitem__(self, feature: str) -> torch.Tensor:
        """Return a live view of a feature's weights."""
        return self.weight[slice(*self._spans[feature])]

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, batch: SparseBatch) -> SparseBatch:
        """Bad offsets give some weights all the same, so that it is the lookup that names them."""
        offsets, count = batch.offsets.long(), len(self._by_feature)
        places = torch.arange(batch.indices.shape[0], device=offsets.device)
        bags = torch.searchsorted(offsets, places, right=True).clamp(1, offsets.shape[0]) - 1
        if batch.batch_sizes is None:
            features = bags // torch.sym_max((offsets.shape[0] - 1) // count, 1)
        else:
            ends = offsets.new_tensor(list(batch.batch_sizes)).cumsum(0)
            features = torch.searchsorted(ends, bags, right=True)
        first, end = offsets.new_tensor(self._by_feature)[features.clamp(max=count - 1)].unbind(1)
        entries = torch.minimum(first + (places - offsets[bags]).clamp(min=0), end - 1)
        weights = nn.functional.pad(self.weight, (0, 1), value=1).index_select(0, entries)
        if batch.weights is not None and batch.weights.shape != weights.shape:
            return batch
        return replace(batch, weights=weights if batch.weights is None else weights * batch.weights)
