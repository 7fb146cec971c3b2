import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recloom.embedding import Adam, RowwiseAdagrad, Table
from recloom.embedding.store.region import Region
from recloom.errors import UserError
from recloom.sharding import plan
from recloom.sharding.planner import place
from recloom.workload import Workload

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"


def planned(tables, ranks, lengths=None, optimizer=RowwiseAdagrad, memory=None, pins=None):
    lengths = lengths or [1] * len(tables)
    traffic = {t.name: (4096, 4096 * n) for t, n in zip(tables, lengths, strict=True)}
    return place(tables, traffic, ranks, optimizer, memory, pins, torch.float32)


def column(result, key):
    return [rank[key] for rank in result.describe()["ranks"]]


def kinds(result):
    return [table["placement"] for table in result.describe()["tables"]]


def test_like_tables_are_dealt_out_whole_and_their_costs_add_up():
    result = plan(Workload.load(WORKLOADS / "multihot.json"), 2)
    assert kinds(result) == ["table"] * 16
    assert column(result, "memory_bytes") == [8 * 500_000 * (64 * 4 + 4)] * 2
    assert column(result, "lookups") == [8 * 2048 * 20] * 2
    # Each asks the other for 8 tables and serves it 8: ids, lengths, embeddings and gradients.
    assert column(result, "traffic_bytes") == [16 * 1024 * (20 * 4 + 4 + 2 * 64 * 4)] * 2


def test_a_giant_is_split_a_dwarf_is_copied_and_a_pin_is_obeyed():
    tables = [Table("giant", 10**8, 64), Table("dwarf", 7, 64), Table("pinned", 10**5, 64)]
    assert kinds(planned(tables, 4)) == ["row", "replicated", "row"]
    result = planned(tables, 4, optimizer=Adam, pins={"pinned": 3})
    assert kinds(result) == ["column", "replicated", "table"]
    assert result.describe()["tables"][2]["ranks"] == [3]


def test_the_recorded_traffic_decides_who_shares_a_rank():
    tables = [Table(f"t{number}", 10**6, 16) for number in range(8)]
    lookups = column(planned(tables, 2, [30, 1, 30, 1, 30, 1, 30, 1]), "lookups")
    assert lookups[0] == lookups[1]


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 3, 50, 999, 20_000]), st.integers(1, 40)),
        min_size=1,
        max_size=6,
    ),
    st.integers(1, 7),
    st.sampled_from([RowwiseAdagrad, Adam]),
    st.sampled_from([1.0, 1.05, 1.5, 9]),
)
def test_every_value_has_one_home_and_no_rank_passes_the_cap(shapes, ranks, optimizer, slack):
    tables = [Table(f"t{number}", *shape) for number, shape in enumerate(shapes)]

    def size(rows, dim):
        return rows * (12 * dim if optimizer is Adam else 4 * dim + 4)

    # What dealing out the rows of every table needs at most.
    cap = slack * sum(size(-(-rows // ranks), dim) for rows, dim in shapes)
    result, memory = planned(tables, ranks, optimizer=optimizer, memory=cap), np.zeros(ranks)
    for table, placement in zip(tables, result._placements, strict=True):
        homes, copied = torch.zeros(table.rows, table.dim), placement.kind == "replicated"
        for rank in range(ranks):
            rows, dim = (region := placement.region(table, rank)).shape
            Region.whole(table).view(homes, region).add_(1)
            memory[rank] += size(rows, dim) + copied * 4 * rows * (dim + 1)
        assert homes.eq(ranks if copied else 1).all()
        assert placement.kind != "column" or optimizer is Adam
    assert column(result, "memory_bytes") == memory.tolist()
    assert memory.max() <= cap


@given(
    st.lists(
        st.builds(range, st.integers(0, 9), st.integers(0, 30), st.integers(1, 6)),
        min_size=2,
        max_size=2,
    )
)
def test_regions_share_the_rows_that_sets_do(rows):
    first, second = (Region(each, range(2)) for each in rows)
    shared = sorted(set(rows[0]) & set(rows[1]))
    assert list(first.overlap(second).rows) == shared
    values = torch.full((len(rows[0]),), -1)
    first.fill(values, second, torch.tensor(rows[1], dtype=torch.int64))
    assert values.tolist() == [row if row in shared else -1 for row in rows[0]]


def test_a_thousand_tables_on_128_ranks_are_even():
    rng = np.random.default_rng(0)
    sizes = (10 ** rng.uniform(1, 8.5, 1000)).astype(int).tolist()
    tables = [Table(f"t{n}", rows, int(rng.choice([16, 64, 128]))) for n, rows in enumerate(sizes)]
    fair = sum(table.rows * (4 * table.dim + 4) for table in tables) / 128
    result = planned(tables, 128, rng.integers(1, 40, 1000).tolist(), memory=1.1 * fair)
    assert max(column(result, "memory_bytes")) <= 1.1 * fair
    assert max(column(result, "lookups")) < 2 * np.mean(column(result, "lookups"))


def test_what_does_not_fit_is_named_with_the_excess():
    tables = [Table("user", 10**9, 24), Table("item", 1000, 24)]
    message = (
        r"rank 0 needs 25.0 GB, which is 9.0 GB over the cap of 16.0 GB.*'user'.*at least 7 ranks"
    )
    with pytest.raises(UserError, match=message):
        planned(tables, 4, memory=16e9)
    with pytest.raises(UserError, match=r"rank 2 needs 100.0 GB.*Change the pins"):
        planned(tables, 4, memory=30e9, pins={"user": 2})


def test_the_command(recloom):
    options = WORKLOADS / "wide.json", "--ranks", 3, "--optimizer", "adam", "--pin", "table1=column"
    described = json.loads(recloom("plan", *options, "--json").out)
    assert described["tables"][1] | {"ranks": None} == {
        "name": "table1", "rows": 500_000, "dim": 128, "placement": "column", "ranks": None,
    }  # fmt: skip
    assert sum(rank["memory_bytes"] for rank in described["ranks"]) == 8 * 500_000 * 128 * 12
    assert ["table1", "500,000", "128", "column", "0-2"] in map(
        str.split, recloom("plan", *options).out.splitlines()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", 0], "ranks must be a whole number from 1"),
        (["--memory-gb", 0.5], "over the cap of 500.0 MB"),
        (["--memory-gb", "nan"], "must be above 0"),
        (["--pin", "table1"], "--pin takes table=place"),
        (["--pin", "table1=2"], "Give a rank from 0 to 1"),
        (["--pin", "table11=row"], "no table 'table11' to pin"),
        (["--pin", "table1=column"], "RowwiseAdagrad works on whole rows"),
        (["--wire-dtype", "int8"], "no wire dtype 'int8'"),
    ],
)
def test_mistakes_in_the_command(recloom, options, message):
    assert message in recloom("plan", WORKLOADS / "wide.json", "--ranks", 2, *options, code=2).err
