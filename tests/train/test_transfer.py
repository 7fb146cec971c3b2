from typing import NamedTuple
from unittest import mock

import torch

from recloom.embedding import SparseBatch
from recloom.train.transfer import Transfer


class Pair(NamedTuple):
    sparse: SparseBatch
    rest: dict


def test_every_tensor_of_a_batch_moves_and_the_callers_batch_stays():
    batch = Pair(SparseBatch.from_lists({"a": [[1]]}), {"x": [torch.ones(2)], "name": "text"})
    moved = Transfer(torch.device("meta"))(batch)
    assert all(x.is_meta for x in (moved.sparse.indices, moved.sparse.offsets, *moved.rest["x"]))
    assert (moved.sparse.keys, moved.rest["name"]) == (("a",), "text")
    assert batch.sparse.indices.is_cpu


def test_a_gpu_gets_pinned_copies_on_a_side_stream_that_the_step_waits_for():
    log = mock.MagicMock()
    log.batch.device, log.there.device = torch.device("cpu"), lambda: torch.device("cuda")
    with mock.patch.object(torch, "cuda", log.cuda):
        Transfer(device := torch.device("cuda"))([log.batch, log.there])
    side, compute = log.cuda.Stream.return_value, log.cuda.current_stream.return_value
    assert log.mock_calls[2:] == [
        mock.call.cuda.stream(side),
        mock.call.cuda.stream().__enter__(),
        mock.call.batch.pin_memory(),
        mock.call.batch.pin_memory().to(device, non_blocking=True),
        mock.call.batch.pin_memory().to().record_stream(compute),
        mock.call.cuda.stream().__exit__(None, None, None),
        mock.call.cuda.current_stream().wait_stream(side),
    ]
