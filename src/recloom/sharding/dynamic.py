"""Dynamic tables on several ranks. An id's owner, which a hash of it names, says which row it has.

The lookup then goes on as in a table that is dealt out by rows.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from recloom._distributed.group import ProcessGroup
from recloom.embedding.operator.indexed import DynamicModule, IndexedModule, States
from recloom.embedding.operator.translation import Translation
from recloom.embedding.store.index import owners_of
from recloom.sharding.placement import Placement


def ask_for_rows(
    group: ProcessGroup,
    features: Sequence[tuple[DynamicModule, Placement] | None],
    indices: torch.Tensor,
    bounds: Sequence[int],
    states_of: Callable[[IndexedModule], States],
) -> tuple[torch.Tensor, Translation]:
    """Give the ids with rows in place of those of dynamic tables, and what this rank has served."""
    ids = indices.to("cpu", torch.int64, copy=True).numpy()
    dynamic = [
        (own, span)
        for own, span in zip(features, map(slice, bounds, bounds[1:]), strict=True)
        if own
    ]
    positions, places, shards, keys = [], [], [], []
    for number, ((_, placement), span) in enumerate(dynamic):
        places.append(owners_of(ids[span], len(placement.ranks)))
        positions.append(np.arange(span.start, span.stop))
        shards.append(np.full(len(places[-1]), len(placement.ranks)))
        keys.append(np.array(placement.ranks)[places[-1]] * len(dynamic) + number)
    position, place, count, key = map(np.concatenate, (positions, places, shards, keys))
    order, each = key.argsort(kind="stable"), [len(dynamic)] * group.size
    counts = torch.from_numpy(np.bincount(key, minlength=sum(each)))
    served = group.exchange(counts, each, each)()
    sent, received = (x.view(group.size, -1).sum(1).tolist() for x in (counts, served))
    asked = group.exchange(torch.from_numpy(ids[position[order]]), sent, received)()
    modules = [module for (module, _), _ in dynamic] * group.size
    translation = Translation(modules, asked, [0, *served.cumsum(0).tolist()])
    translation.admit(states_of)
    rows = group.exchange(translation.rows, received, sent)().numpy()
    ids[position[order]] = rows * count[order] + place[order]
    return torch.from_numpy(ids).to(indices.device), translation
