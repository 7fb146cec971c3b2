"""Dynamic tables against a dictionary and against plain tables, and tables behind a cache."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recloom import embedding
from recloom.embedding import BatchedEmbedding, DynamicTable, RowwiseAdagrad, Table
from recloom.embedding.store import index
from recloom.sharding import plan
from recloom.workload import Workload, WorkloadRecorder

OPTIMIZERS = ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "PartialRowwiseLAMB", "LARS"]
SCATTER = 0x9E3779B97F4A7C15 - 2**64


def singly(op, ids):
    return op(torch.tensor(ids, dtype=torch.int64), torch.arange(len(ids) + 1))


def make(capacity, seed=0, **options):
    torch.manual_seed(seed)
    op = BatchedEmbedding([DynamicTable("t", capacity, 4, **options)])
    return op, RowwiseAdagrad(op, lr=0.1)


def step(op, optimizer, ids):
    (output := singly(op, ids)).sum().backward()
    optimizer.step()
    return output.detach()


def stored(op):
    return op.stored_ids("t").tolist()


class Plain:
    """A dictionary that does what the docs promise."""

    def __init__(self, capacity, admit_after, evict, ttl):
        self.capacity, self.admit_after, self.evict, self.ttl = capacity, admit_after, evict, ttl
        self.rows, self.used, self.uses, self.seen = {}, {}, Counter(), Counter()
        self.clock, self.counts = 0, Counter()

    def call(self, ids):
        self.clock += 1
        for key in [x for x in self.rows if self.ttl and self.clock - self.used[x] > self.ttl]:
            self.remove(key)
        self.used |= {key: self.clock for key in ids if key in self.rows}
        self.counts.update("hits" if key in self.rows else "misses" for key in ids)
        for key in (key for key in ids if key not in self.rows):
            self.seen[key] += 1
            if self.seen[key] >= self.admit_after:
                self.admit(key)
        self.uses.update(key for key in ids if key in self.rows)

    def remove(self, key):
        del self.rows[key], self.uses[key]
        self.counts["evictions"] += 1

    def admit(self, key):
        idle = [x for x in self.rows if self.used[x] < self.clock]
        if len(self.rows) == self.capacity and idle:
            by_uses = self.evict == "lfu"
            self.remove(
                min(idle, key=lambda x: (self.uses[x] * by_uses, self.used[x], self.rows[x]))
            )
        if len(self.rows) == self.capacity:
            self.counts["overflows"] += 1
            return
        self.rows[key] = min(set(range(self.capacity)) - set(self.rows.values()))
        self.used[key], self.seen[key] = self.clock, 0
        self.counts["admissions"] += 1


some_id = st.sampled_from([0, -1, 2**63 - 1, -(2**63), 2**32, *range(1, 9)])


@given(
    st.lists(st.lists(some_id, max_size=6), max_size=25),
    st.integers(1, 7),
    st.integers(1, 3),
    st.sampled_from(["lru", "lfu"]),
    st.none() | st.integers(1, 4),
)
def test_it_keeps_the_ids_that_a_dictionary_would(calls, capacity, admit_after, evict, ttl):
    op, optimizer = make(capacity, admit_after=admit_after, evict=evict, ttl=ttl)
    plain = Plain(capacity, admit_after, evict, ttl)
    for ids in calls:
        step(op, optimizer, ids)
        plain.call(ids)
        assert stored(op) == sorted(plain.rows)
    assert Counter(op.counters("t")) == plain.counts


@pytest.mark.parametrize("ttl", [None, 9])
def test_queued_victims_are_just_the_least_recent(monkeypatch, ttl):
    monkeypatch.setattr(index, "_SMALL", 4)
    (op, optimizer), plain = make(120, ttl=ttl), Plain(120, 1, "lru", ttl)
    for ids in np.random.default_rng(0).zipf(1.1, (150, 20)).tolist():
        step(op, optimizer, ids)
        plain.call(ids)
        assert stored(op) == sorted(plain.rows)


def bags(rng, limit, features=3, size=16):
    lengths = rng.integers(4, size=features * size)
    offsets = torch.from_numpy(np.append(0, lengths.cumsum()))
    return torch.from_numpy(rng.zipf(1.2, lengths.sum()) % limit), offsets


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("pooling", "dtype"),
    [("sum", torch.float32), ("mean", torch.bfloat16), ("none", torch.float16)],
)
def test_with_room_it_trains_as_a_plain_table_beside_one(name, pooling, dtype):
    def operator(kind):
        torch.manual_seed(0)
        return BatchedEmbedding(
            [kind("t", 50, 4, pooling, dtype=dtype), Table("p", 50, 4, pooling)], [0, 1, 0]
        )

    dynamic, plain, first, rng = (
        *map(operator, (DynamicTable, Table, DynamicTable)),
        np.random.default_rng(0),
    )
    every = torch.arange(50) * SCATTER
    start = first.per_feature(every, torch.arange(51).clamp(max=50), batch_sizes=[50, 0, 0])[0]
    plain.weight("t").detach().copy_(start)
    optimizers = [
        getattr(embedding, name)(x, lr=0.1, stochastic_rounding=False) for x in (dynamic, plain)
    ]
    for _ in range(6):
        ids, offsets = bags(rng, 50)
        raw, kept = ids * SCATTER, slice(offsets[16], offsets[32])
        raw[kept] = ids[kept]
        outputs = dynamic(raw, offsets), plain(ids, offsets)
        assert torch.equal(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            output.sin().sum().backward()
            optimizer.step()


def test_a_new_row_depends_on_the_seed_and_its_id_and_starts_afresh():
    (one, optimizer), (other, second) = make(1), make(100)
    for key in (5, 6, 5):
        step(one, optimizer, [key])
    step(other, second, [9, 8, 5])
    assert torch.equal(singly(one, [5]), singly(other, [5]))
    assert not torch.equal(singly(make(9)[0], [5]), singly(make(9, seed=1)[0], [5]))


def test_unknown_ids_share_a_trained_row_and_eval_changes_nothing():
    op, optimizer = make(5, admit_after=2, ttl=1)
    step(op, optimizer, [1, 2, 2])
    before = copy.deepcopy(op.state_dict())
    outputs = [singly(op.eval(), [1, 7, 2]) for _ in range(4)][-1]
    assert torch.equal(outputs[0], outputs[1])
    assert outputs[0].all()
    assert not torch.equal(outputs[0], outputs[2])
    torch.testing.assert_close(op.state_dict(), before, rtol=0, atol=0)


def test_a_row_with_a_pending_gradient_stays():
    op, optimizer = make(2, ttl=1)
    first = singly(op, [1])
    singly(op, [2]).sum().backward()
    for _ in range(3):
        singly(op, [3])
    assert (stored(op), op.counters("t")["overflows"]) == ([1, 2], 3)
    first.sum().backward()
    optimizer.step()
    singly(op, [3])
    assert stored(op) == [3]


@pytest.mark.parametrize("options", [{}, {"evict": "lfu", "ttl": 6}])
def test_it_resumes_bit_for_bit_on_any_threads(options):
    calls, ends = np.random.default_rng(0).zipf(1.05, (14, 9000)).tolist(), []
    for threads, pause in ((1, None), (2, 7)):
        torch.set_num_threads(threads)
        op, optimizer = make(5000, admit_after=2, dtype=torch.bfloat16, **options)
        for number, ids in enumerate(calls):
            if number == pause:
                saved = copy.deepcopy([op.state_dict(), optimizer.state_dict()])
                op, optimizer = make(5000, 1, admit_after=2, dtype=torch.bfloat16, **options)
                op.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            step(op, optimizer, [x % 30_000 for x in ids])
        ends.append([op.state_dict(), optimizer.state_dict()["state"]])
    assert op.counters("t")["evictions"]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_memory_and_saved_state_follow_the_ids_stored():
    op, optimizer = make(500_000_000)
    step(op, optimizer, [3, 4])
    assert sum(x.nbytes for x in op.state_dict().values()) < 1000
    assert [len(x) for x in optimizer.state_dict()["state"][0].values() if torch.is_tensor(x)] == [
        3
    ]
    with pytest.raises(RuntimeError, match="it has 2 rows, and room for 1"):
        make(1)[0].load_state_dict(op.state_dict())


def test_bad_input_admits_nothing():
    op = BatchedEmbedding([DynamicTable("t", 5, 4), Table("p", 5, 4)])
    with pytest.raises(IndexError, match="table 'p'"):
        op(torch.tensor([2**40, 5]), torch.arange(3))
    for offsets in ([0, 3, 2], [0, 2, 1, 1, 2]):
        with pytest.raises(ValueError, match="offsets"):
            op(torch.tensor([2**40, 1]), torch.tensor(offsets))
    assert stored(op) == []
    with pytest.raises(ValueError, match="admit_after must be"):
        DynamicTable("t", 5, 4, admit_after=0)


def test_it_shows_in_workloads_and_plans(tmp_path):
    op, optimizer = make(100, admit_after=2, ttl=50)
    with WorkloadRecorder(op) as recorder:
        step(op, optimizer, [1, 1, 2**50])
    recorder.workload().save(tmp_path / "w.json")
    workload = Workload.load(tmp_path / "w.json")
    assert workload.tables == op.tables
    described = plan(workload, 2).describe()
    assert described["tables"][0]["dynamic"]
    assert described["ranks"][0]["memory_bytes"] > 50 * (16 + 4 + index.SLOT_BYTES)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_cache_over_a_file_equals_the_whole_table(name, tmp_path, pytestconfig):
    def pair(**options):
        torch.manual_seed(0)
        op = BatchedEmbedding([Table("t", 500, 4, "mean", **options)], [0, 0, 0])
        return op, getattr(embedding, name)(op, lr=0.1)

    rng, cached = np.random.default_rng(0), {"cache_rows": 110, "path": tmp_path / "t"}
    sides = [pair(**cached), pair()]
    for number in range(20):
        if number == 10:
            saved = copy.deepcopy([x.state_dict() for x in sides[0]])
            sides[0] = pair(**cached)
            for part, own in zip(sides[0], saved, strict=True):
                part.load_state_dict(own)
        calls = bags(rng, 500), bags(rng, 500)
        for op, optimizer in sides:
            sum(op(*call).sin().sum() for call in calls).backward()
            optimizer.step()
    ends = [[op.state_dict(), optimizer.state_dict()["state"]] for op, optimizer in sides]
    # The GPU's kernels group a row's gradients by their places among all rows, which a cache moves.
    exactly = {} if pytestconfig.option.gpu_kernels else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(*ends, **exactly)
    assert sides[0][0].counters("t")["evictions"] > 100
    assert torch.equal(pair(path=tmp_path / "t")[0].weight("t").cpu(), ends[0][0]["t.weight"].cpu())


def test_a_cache_refuses_bad_ids_and_too_many():
    op = BatchedEmbedding([Table("t", 50, 4, cache_rows=2)]).eval()
    with pytest.raises(IndexError, match="50"):
        singly(op, [1, 50])
    with pytest.raises(RuntimeError, match="more than its 2 cache_rows"):
        singly(op, [1, 2, 3])
    op.bad_ids = "skip"
    assert torch.equal(
        singly(op, [49, -1]), op.state_dict()["t.weight"][[49, 0]] * torch.eye(2)[0, :, None]
    )
