"""What each second way to encode a cell is worth: the `encode_tidy` methods, and the NumPy twins.

python -m benchmarks.encoders

Times are of the processor, on one thread. The sides take turns, and the figures are medians.
"""

import contextlib
import importlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import process_time
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.quality import recloom
from benchmarks.report import print_header, print_row
from recloom._native import lazy
from recloom.data.cells import numbers, text
from recloom.features import hashing, histories, quantiles, rows, whole_numbers, words
from recloom.features.roles.base import Role
from recloom.features.roles.catalog import ROLES
from recloom.serving import Recommender, Scorer
from recloom.signals import search

TURNS = 9
REQUEST_ROWS, CHUNK_ROWS = 100, 50_000
rng = np.random.default_rng(0)


def compare(sides, call, make_input, calls):
    """Give the seconds of a call under each side, which makes a context manager."""
    seconds = [[] for _ in sides]
    for _ in range(TURNS + 1):
        for side, spent in zip(sides, seconds, strict=True):
            inputs = [make_input() for _ in range(calls)]
            with side():
                start = process_time()
                for given in inputs:
                    call(given)
                spent.append((process_time() - start) / calls)
    return [median(spent[1:]) for spent in seconds]  # The first turn compiles.


def beside(seconds, base):
    return f"{seconds * 1e6:,.0f} ({seconds / base:.1f}x)"


def log_of(count):
    return pd.DataFrame(
        {
            "user_id": [f"u{x}" for x in rng.integers(300, size=count)],
            "item_id": [f"i{x}" for x in rng.integers(200, size=count)],
            "query_id": [f"q{x}" for x in rng.integers(200, size=count)],
            "price": rng.lognormal(size=count).round(4),
            "shelf": rng.integers(150, size=count) * 7,
            "tags": [f"t{x}|t{y}" for x, y in rng.integers(40, size=(count, 2))],
            "title": [f"The {x} word of {y}" for x, y in rng.integers(90, size=(count, 2))],
            "time": 1_700_000_000 + rng.integers(10**7, size=count),
            "click": rng.integers(2, size=count),
        }
    )


def export_bundles(folder):
    """Make a plain ranker, one with every kind of input, and a retrieval model."""
    log = log_of(6000)
    log.to_csv(folder / "log.csv", index=False)
    users = log[["user_id"]].drop_duplicates()
    users.assign(age=rng.random(len(users))).to_csv(folder / "users.csv", index=False)
    ranking = ["--label=click", "--epochs=1", "--model=dcn", "--set=columns.shelf=number"]
    events = ["--user=user_id", "--item=item_id", "--time=time"]
    everything = ["--join", folder / "users.csv", "--set=columns.query_id.buckets=50"]
    options = {
        "plain": [*ranking, "--set=columns.title=ignored"],
        "full": [*ranking, *events, *everything],
        "retrieval": [*events, "--model=item-to-item"],
    }
    for name, given in options.items():
        recloom("train", folder / "log.csv", *given, "--out", folder / f"{name}-run")
        recloom("export", folder / f"{name}-run", "--out", folder / name)


def tidy_methods(folder):
    """Time whole calls on cells that are new to the scorer, with each method on and off."""
    scorer = Scorer(folder / "plain")
    new = itertools.count(10**6)

    def new_row():
        number = next(new)
        ids = {name: f"{name[0]}{number}" for name in ("user_id", "item_id", "query_id")}
        others = {"price": number / 7e5, "shelf": number, "tags": f"t1|t{number}"}
        return ids | others | {"time": 1_700_000_000 + number}

    @contextlib.contextmanager
    def without(roles):
        with contextlib.ExitStack() as stack:
            for role in roles:
                stack.enter_context(mock.patch.object(role, "encode_tidy", Role.encode_tidy))
            yield

    tidy = {name: x for name, x in ROLES.items() if x.encode_tidy is not Role.encode_tidy}
    turned_off = {"None": [], **{name: [x] for name, x in tidy.items()}, "All": tidy.values()}
    sides = [lambda roles=roles: without(roles) for roles in turned_off.values()]
    one = compare(sides, scorer.score, lambda: [new_row()], 30)
    several = compare(sides, scorer.score, lambda: [new_row() for _ in range(20)], 10)
    print_header("`encode_tidy` turned off", "1 row, µs", "20 rows, µs")
    for name, first, second in zip(turned_off, one, several, strict=True):
        print_row(name, beside(first, one[0]), beside(second, several[0]))


def twins():
    """Give the loops that have a twin, by their modules and names."""
    modules = text, numbers, hashing, histories, quantiles, rows, whole_numbers, words, search
    return {
        (module, name): loop
        for module in modules
        for name, loop in vars(module).items()
        if isinstance(loop, lazy.Loop) and loop.plain is not None
    }


def twins_that_serving_calls(folder):
    """Serve as the slim install does, where a loop without a twin is an error."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(lazy._Policy, "has_numba", False))
        spies = {
            name: stack.enter_context(mock.patch.object(loop, "plain", wraps=loop.plain))
            for (_, name), loop in twins().items()
        }
        Scorer(folder / "full").score(log_of(REQUEST_ROWS).astype(str))
        Recommender(folder / "retrieval").recommend(["i1", "i2"])
    return {name for name, spy in spies.items() if spy.called}


def workloads(count):
    """For each loop, give a call that runs it on so many rows, as its own callers do."""
    log = log_of(count)
    ids, titles, prices = (
        pa.array(log[name].astype(str).tolist(), pa.large_string())
        for name in ("user_id", "title", "price")
    )
    amounts, shelves = log.price.to_numpy(), log.shelf.to_numpy(float)
    learnt = quantiles.Quantiles.fit(rng.lognormal(size=50_000), 32)
    table = rng.integers(100, size=(1_000_000, 16), dtype=np.int32)
    listed, offsets = table.ravel(), np.arange(len(table) + 1) * 16
    times, rests = np.arange(1e6), np.zeros(10**6, np.int16)
    starts = rng.integers(len(times) - 50, size=count)
    items, users = 10_000, max(count // 500, 1)
    catalogue = search.Catalogue(
        np.zeros((items, 0), np.float32),
        rng.integers(items, size=(items, 50), dtype=np.int32),
        rng.random((items, 50), np.float32),
        rng.random(items, np.float32),
        np.array([0.0, 1, 1]),
        0.9,
        50,
    )
    seen = rng.integers(items, size=20 * users, dtype=np.int32)
    lists = search.Lists(np.arange(users + 1) * 20, seen, np.ones(len(seen), np.float32))

    def top():
        catalogue.top(np.zeros((users, 0), np.float32), lists, 10)

    return {
        "_kinds": lambda: text.kinds_of_bytes(ids),
        "_parse_short": lambda: numbers.plain_numbers(prices),
        "_crc32": lambda: hashing.Buckets(1000).look_up(ids),
        "_fnv": lambda: hashing.wide_hash(ids),
        "_first_not_before": lambda: histories._first_not_before(
            times, rests, starts, starts + 50, starts + 20.0, rests[:count]
        ),
        "_count_below": lambda: learnt.encode(amounts),
        "_place": lambda: learnt.encode(amounts),
        "_copy_lists": lambda: rows.take_lists(listed, offsets, rng.integers(10**6, size=count)),
        "_copy_rows": lambda: rows._take_rows(table, rng.integers(10**6, size=count)),
        "_spell": lambda: whole_numbers.whole_numbers(shelves),
        # Its twin is so slow that a tenth of a chunk is enough.
        "_divide": lambda: words.words_and_pieces(titles[: CHUNK_ROWS // 10], 1 << 16),
        "_add_neighbours": top,
        "_select": top,
    }


def numba_seconds():
    """Give what a new process pays for its first compiled loop, which is already on disk."""
    script = (
        "import time; from recloom.features import hashing; from recloom.data import buffers\n"
        "ids = buffers.text_array(['a']); start = time.process_time()\n"
        "hashing.wide_hash(ids); print(time.process_time() - start)"
    )
    return median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))


def numpy_twins(needed):
    importlib.import_module("numba")  # From now on, every loop is compiled unless it is replaced.
    sizes = [(workloads(REQUEST_ROWS), 20), (workloads(CHUNK_ROWS), 1)]
    titles = "Request, compiled, µs", "Its twin", "Chunk, compiled, µs", "Its twin"
    print_header("Loop", "The slim install calls its twin", *titles)
    for (module, name), loop in twins().items():
        sides = (
            contextlib.nullcontext,
            lambda module=module, name=name, loop=loop: mock.patch.object(module, name, loop.plain),
        )
        cells = []
        for calls, repeats in sizes:
            compiled, plain = compare(sides, lambda call: call(), lambda x=calls[name]: x, repeats)
            cells += [f"{compiled * 1e6:,.0f}", beside(plain, compiled)]
        print_row(f"`{name}`", "Yes" if name in needed else "No", *cells)
    print(f"\nLoading Numba, which a twin spares a server, takes {numba_seconds():.2f} s.")


def main():
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export_bundles(folder)
        tidy_methods(folder)
        needed = twins_that_serving_calls(folder)
    numpy_twins(needed)


if __name__ == "__main__":
    main()
