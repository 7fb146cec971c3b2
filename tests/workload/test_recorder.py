import copy
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from recloom.embedding import BatchedEmbedding, EmbeddingCollection, SparseBatch, Table, quantize
from recloom.workload import Workload, WorkloadRecorder
from recloom.workload.recorder import recorder_state
from recloom.workload.windows import Windows
from tests.workload.traffic import joined, operator, record, single


def test_the_config_describes_the_operator_and_its_calls():
    tables = [Table("a", 100, 8), Table("b", 30, 4, "mean", dtype=torch.float16)]
    batch = joined([([2, 2], [1, 1, 1, 2]), ([0, 1], [7]), ([3, 3], range(6))], torch.int32)
    workload = record(BatchedEmbedding(tables, [0, 1, 0]), [(*batch, torch.ones(11))])
    assert (workload.T, workload.E, workload.D) == (3, 77, 7)
    assert (workload.Es, workload.Ds) == ((100, 30, 100), (8, 4, 8))
    assert workload.embedding_specs == ((100, 8), (30, 4))
    assert workload.feature_table_map == (0, 1, 0)
    assert (workload.mixed_dim, workload.weighted) == (True, True)
    assert (workload.batch_params.Bs, workload.batch_params.sigma_B) == ((2, 2, 2), None)
    assert workload.pooling_params.Ls == (2, 0.5, 3)
    assert {p.index_dtype for p in workload.indices_params_list} == {"torch.int32"}
    assert workload.recloom.features[0].reuse.repeats == ((1, 1), (3, 1))
    assert workload.recloom.features[2].reuse.overlap == 2
    rebuilt = workload.operator()
    assert (rebuilt.tables, rebuilt.feature_table_map) == (tuple(tables), (0, 1, 0))


@st.composite
def calls(draw):
    rows = draw(st.lists(st.sampled_from([1, 2, 3, 50, 10**5]), min_size=1, max_size=3))
    table_map = [*range(len(rows)), *draw(st.lists(st.integers(0, len(rows) - 1), max_size=2))]
    batches = []
    for _ in range(draw(st.integers(1, 6))):
        bags = [st.lists(st.integers(0, rows[table] - 1), max_size=12) for table in table_map]
        batches.append(
            [draw(st.lists(bag, min_size=not f, max_size=5)) for f, bag in enumerate(bags)]
        )
    return rows, table_map, batches


@pytest.mark.filterwarnings("error:The workload")
@given(
    calls(), st.sampled_from(["sum", "mean", "none"]), st.sampled_from([torch.int32, torch.int64])
)
def test_any_calls_are_counted_saved_and_replayed(tmp_path, calls, pooling, dtype):
    rows, table_map, batches = calls
    op = operator(*rows, table_map=table_map, pooling=pooling)
    with WorkloadRecorder(op) as recorder:
        for batch in batches:
            lengths = [len(bag) for bags in batch for bag in bags]
            ids = [each for bags in batch for bag in bags for each in bag]
            op(*joined([(lengths, ids)], dtype), batch_sizes=[*map(len, batch)])
    workload = recorder.workload()
    for feature, own in enumerate(zip(*batches, strict=True)):
        counts = [Counter(each for bag in bags for each in bag) for bags in own]
        lookups, bags = sum(c.total() for c in counts), sum(map(len, own))
        assert workload.pooling_params.Ls[feature] == pytest.approx(lookups / (bags or 1), 1e-5)
        [(usual, times)] = Counter(map(len, own)).most_common(1)
        size = usual if times > len(own) / 2 else round(bags / len(own))
        assert workload.batch_params.Bs[feature] == max(1, size)
        reuse = workload.recloom.features[feature].reuse
        distinct = sum(amount for _, amount in reuse.repeats) if lookups else 0
        means = [np.mean([*map(len, counts)])]
        if times > len(own) / 2:  # the usual size counts from when it took the lead
            found = [len(c) for c, bags in zip(counts, own, strict=True) if len(bags) == usual]
            means = [np.mean(found[first:]) or means[0] for first in range(times)]
        assert distinct in [pytest.approx(mean, 1e-5) for mean in means]
    for each in (workload, workload.scaled(batch=3.3), workload.scaled(rows=0.4, batch=0.5)):
        each.save(tmp_path / "w.json")
        assert Workload.load(tmp_path / "w.json") == each
        rebuilt = each.operator()
        for batch in each.batches(5):
            assert (batch[0].dtype, batch[1].dtype, batch[2]) == (dtype, dtype, None)
            rebuilt(*batch, batch_sizes=each.batch_sizes)


@pytest.mark.parametrize("per_batch", [3, 300, 30_000])
def test_windows_are_counted_within_the_sketchs_error(per_batch):
    ids = np.random.default_rng(0).integers(per_batch * 20, size=(70, per_batch))
    workload = record(operator(10**6), [joined([single(own)]) for own in ids])
    windows = dict(workload.recloom.features[0].reuse.windows)
    assert list(windows) == [4, 16, 64, 70]
    for length in (4, 16, 64, 70):
        starts = range(0, 71 - length, length)
        exact = np.mean([len(np.unique(ids[start : start + length])) for start in starts])
        assert windows[length] == pytest.approx(exact, 0.04)


@pytest.mark.parametrize(
    ("timing", "recorded"),
    [
        ({}, range(12)),
        ({"start": 2, "end": 8, "interval": 3}, [2, 5, 8]),
        ({"start": 1, "interval": 5, "burst": 2}, [1, 2, 6, 7, 11]),
    ],
)
def test_start_end_and_interval(timing, recorded):
    op = operator(10)
    with WorkloadRecorder(op, **timing) as recorder:
        for call in range(12):
            op(*joined([([call + 1], [0] * (call + 1))]))
    op(*joined([single([1])]))
    lengths = recorder.workload().recloom.features[0].lengths
    assert [length - 1 for length, _ in lengths] == list(recorded)


def test_memory_does_not_grow_and_no_id_is_kept(tmp_path):
    op, sizes = operator(10**7), []
    with WorkloadRecorder(op) as recorder:
        for start in range(0, 10**6, 10**4):
            op(*joined([single([9_876_543] * 99 + list(range(start, start + 10**4)))]))
            sizes.append(len(state := pickle.dumps(recorder_state(recorder))))
    assert max(sizes) == min(sizes) < 60_000
    assert (9_876_543).to_bytes(4, "little") not in state
    recorder.workload().save(tmp_path / "w.json")
    assert "9876543" not in (tmp_path / "w.json").read_text()


def test_recording_changes_neither_inputs_nor_results():
    op, batch = BatchedEmbedding([Table("a", 9, 4)]), joined([single([8, 1, 5, 1])], torch.int32)
    before = op(*batch)
    with WorkloadRecorder(op):
        assert torch.equal(op(*batch), before)
        assert not copy.deepcopy(op)._observers
    assert batch[0].tolist() == [8, 1, 5, 1]


def test_a_model_that_holds_its_recorder_can_be_copied():
    model, batch = nn.ModuleList([operator(9)]), joined([single([1])])
    model.recorder = WorkloadRecorder(model).attach()
    model[0](*batch)
    twin = copy.deepcopy(model)
    with twin.recorder:
        twin[0](*batch)
    assert (model.recorder.recorded, twin.recorder.recorded) == (1, 2)


def test_collections_and_quantized_tables():
    collection = EmbeddingCollection([Table("item", 50, 4)], {"item": "item", "seen": "item"})
    batch = SparseBatch.from_lists({"seen": [[1, 2, 3], []], "item": [[1], [2]]})
    for module in (collection, quantize(collection)):
        with WorkloadRecorder(nn.ModuleList([module])) as recorder:
            module(batch)
        assert recorder.workload().pooling_params.Ls == (1, 1.5)
        assert recorder.workload().feature_table_map == (0, 0)


def test_skipped_ids_and_batches_without_bags_are_left_out():
    op = BatchedEmbedding([Table("a", 9, 4)], bad_ids="skip")
    workload = record(op, [joined([([3, 1], [1, 99, -1, 2])]), joined([single([])])])
    assert (workload.recloom.batches, workload.pooling_params.Ls) == (1, (1,))


def test_a_failure_warns_once_and_loses_only_its_batches():
    op, batch = operator(9), joined([single([1, 2])])
    with WorkloadRecorder(op) as recorder:
        with (
            mock.patch.object(Windows, "add", side_effect=MemoryError),
            pytest.warns(UserWarning, match="Call 0 could not be recorded") as caught,
        ):
            outputs = [op(*joined([([3], [1, 2, 3])])) for _ in range(3)]
        op(*batch)
    assert (len(caught), len(outputs)) == (1, 3)
    assert recorder.workload() == record(op, [batch])


def test_mistakes():
    with WorkloadRecorder(op := operator(3), start=5) as recorder:
        op(*joined([single([1])]))
    with pytest.raises(RuntimeError, match="Lower start"):
        recorder.workload()
    with pytest.raises(ValueError, match="holds 2 embedding operators"):
        WorkloadRecorder(nn.ModuleList([operator(3), operator(3)]))
    with pytest.raises(ValueError, match="end must be a whole number of at least 5"):
        WorkloadRecorder(operator(3), start=5, end=4)
    with pytest.raises(ValueError, match="interval must be"):
        WorkloadRecorder(operator(3), interval=0)
    with pytest.raises(RuntimeError, match="No batch was recorded in 0 calls"):
        WorkloadRecorder(operator(3)).workload()
