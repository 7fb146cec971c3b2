"""The gradient of tables that every rank has a copy of."""

from types import SimpleNamespace

import torch

from recloom._distributed.group import ProcessGroup
from recloom.embedding.kernels.faults import FaultLog
from recloom.embedding.kernels.interface import SKIPPED, Gradient, Kernels, Tables, Targets
from recloom.embedding.kernels.rules import Operand
from recloom.embedding.operator import inputs
from recloom.profiler import annotate


def _note_gradient(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
    state.gradient, state.reads = g, state.reads + 1
    return w


@annotate("recloom.gradient_exchange")
def summed(
    kernels: Kernels,
    fault_log: FaultLog,
    group: ProcessGroup,
    own: Gradient,
    tables: Tables,
    numbers: frozenset[int],
) -> Gradient:
    """Return the sum over all ranks, as one lookup of each row that any of them read.

    Other rows are skipped rather than given zeros, which would move their moments and decay them.
    """
    features = tables.features
    order = sorted(numbers, key=features.table_map.index)
    rows = [features.tables[number].rows for number in order]
    sizes = [tables.weights[number].numel() for number in order]
    values, reads = (both := own.values.new_zeros(sum(sizes) + sum(rows))).split(
        [sum(sizes), sum(rows)]
    )
    states = [
        {"gradient": gradient.view(len(read), -1), "reads": read}
        for gradient, read in zip(values.split(sizes), reads.split(rows), strict=True)
    ]
    kernels.update([own], Targets(tables, order, states), _note_gradient, {}, None)
    group.add_up(both)

    device, batch_sizes = both.device, [0] * len(features)
    for number, count in zip(order, rows, strict=True):
        batch_sizes[features.table_map.index(number)] = count
    ids = torch.cat([torch.arange(count, device=device) for count in rows])
    given = ids.masked_fill_(reads == 0, SKIPPED), torch.arange(len(ids) + 1, device=device)
    lookups = inputs.check_call(
        kernels, features, fault_log, device, *given, None, batch_sizes, False
    )
    if lookups.deferred is not None and lookups.deferred.divisors is not None:
        lookups.deferred.divisors.fill_(1)  # which a forward pass would have done
    return Gradient(lookups, values.view(lookups.layout.shape))
