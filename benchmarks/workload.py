"""How close a replay comes to the recorded batches, beside FBGEMM's.

python -m benchmarks.workload [FOLDER]

FOLDER holds criteo/ and movietweetings/, and adds those data sets.
"""

import argparse
import contextlib
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch
from fbgemm_gpu.tbe.bench.tbe_data_config_bench_helper import generate_requests
from fbgemm_gpu.tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter

from benchmarks.report import print_header, print_row
from recloom.embedding import BatchedEmbedding, Table
from recloom.workload import WorkloadRecorder
from recloom.workload.replaying.settings import Model
from recloom.workload.replaying.sides import Recloom, by_feature
from recloom.workload.replaying.timing import Contender, measure

BATCHES, DIM = 16, 32


def zipf_case(rows, exponent, features=4, bags=2048, length=10):
    """Drawn without Recloom's generator."""
    rng = np.random.default_rng(0)
    mass = np.cumsum(np.arange(1.0, rows + 1) ** -exponent)
    offsets = torch.arange(features * bags + 1) * length
    ranks = np.searchsorted(mass, rng.random((BATCHES, features * bags * length)) * mass[-1])
    batches = [(ids, offsets, None) for ids in torch.from_numpy(rng.permutation(rows)[ranks])]
    return [rows] * features, range(features), batches


def log_case(tables, size):
    """The first batches of a log. A table is a list of columns, each an Arrow array of lists."""
    rows, table_map, features = [], [], []
    for number, columns in enumerate(tables):
        ids = pc.unique(pa.concat_arrays([column.flatten() for column in columns]))
        rows.append(len(ids))
        table_map += [number] * len(columns)
        features += [(column, ids) for column in columns]
    batches = []
    for start in range(0, BATCHES * size, size):
        parts = [(column[start : start + size], ids) for column, ids in features]
        indices = np.concatenate([pc.index_in(part.flatten(), ids) for part, ids in parts])
        lengths = np.concatenate([[0], *(part.value_lengths().fill_null(0) for part, _ in parts)])
        batches.append((torch.from_numpy(indices).long(), torch.from_numpy(lengths.cumsum()), None))
    return rows, table_map, batches


def read_lists(folder, names, **options):
    """An empty cell is an empty bag."""
    text = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True
    )
    table = pyarrow.csv.read_csv(next(folder.glob("train.*")), convert_options=text, **options)
    return [pc.split_pattern(table[name].combine_chunks(), "|") for name in names]


def real_cases(folder):
    columns = read_lists(
        folder / "criteo",
        [f"f{number}" for number in range(14, 40)],
        read_options=pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        parse_options=pyarrow.csv.ParseOptions(delimiter="\t"),
    )
    yield "criteo", log_case([[column] for column in columns], 500)
    names = ["user_id", "movie_id", "liked_history", "genres"]
    user, movie, history, genres = read_lists(folder / "movietweetings", names)
    yield "movietweetings", log_case([[user], [movie, history], [genres]], 2048)


def statistics(batches, features):
    """For each feature: the distinct share of a batch, that of all batches, and a bag's length."""
    bags = (len(batches[0][1]) - 1) // features
    parts = [np.split(ids.numpy(), offsets[bags:-1:bags].numpy()) for ids, offsets, _ in batches]
    result = []
    for own in zip(*parts, strict=True):
        lookups = sum(map(len, own))
        distinct = sum(len(np.unique(ids)) for ids in own), len(np.unique(np.concatenate(own)))
        result.append([*np.divide(distinct, max(lookups, 1)), lookups / bags / len(batches)])
    return np.array(result)


@contextlib.contextmanager
def quiet():
    """FBGEMM's generator prints its timings from C++, past sys.stdout."""
    kept = os.dup(1)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@quiet()
def fbgemm_replay(workload, batch):
    """Its reporter describes one batch."""
    with tempfile.TemporaryDirectory() as folder:
        reporter = TBEBenchmarkParamsReporter(1, bucket=folder)
        rows, dims = list(workload.Es), list(workload.Ds)
        sizes = torch.tensor(rows), torch.tensor(dims)
        config = reporter.extract_params(*sizes, *batch[:2], Es=rows, Ds=dims)
    return [(r.indices, r.offsets, None) for r in generate_requests(config, BATCHES)]


def compare(name, rows, table_map, real):
    tables = [Table(f"t{i}", own, DIM, init_scale=0) for i, own in enumerate(rows)]
    operator = BatchedEmbedding(tables, table_map)
    with WorkloadRecorder(operator) as recorder:
        for batch in real:
            operator(*batch)
    workload = recorder.workload()
    replays = [list(workload.batches(BATCHES))]
    try:
        replays.append(fbgemm_replay(workload, real[0]))
    except RuntimeError:
        replays.append(fbgemm_by_feature(workload, real[0]))
    side = Recloom(workload, Model(None, "RowwiseAdagrad"))
    contenders = [Contender(side, own, torch.get_num_threads()) for own in (real, *replays)]
    steps = [times["step_ms"]["median"] for times in measure(contenders, 3)]
    truth, cells = statistics(real, workload.T), []
    for batches, step in zip(replays, steps[1:], strict=True):
        errors = statistics(batches, workload.T) / truth - 1
        worst = np.take_along_axis(errors, np.abs(errors).argmax(0)[None], 0)[0]
        cells.append([f"{x:+.1%}" for x in (*worst, step / steps[0] - 1)])
    print_row(name, *(" / ".join(pair) for pair in zip(*cells, strict=True)))


def fbgemm_by_feature(workload, batch):
    """Its reporter fails on a feature with few values. Those keep the first batch's real ids."""
    columns = []
    for rows, own in zip(workload.Es, by_feature(workload, batch), strict=True):
        try:
            columns.append(fbgemm_replay(mock.Mock(Es=[rows], Ds=[DIM]), own))
        except RuntimeError:
            columns.append([own] * BATCHES)
    batches = []
    for parts in zip(*columns, strict=True):
        lengths = torch.cat([torch.tensor([0]), *(offsets.diff() for _, offsets, _ in parts)])
        batches.append((torch.cat([ids for ids, _, _ in parts]), lengths.cumsum(0), None))
    return batches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    logging.disable(logging.WARNING)
    print("The worst feature's error, and the step's: Recloom's replay / FBGEMM's.")
    print_header("Ids", "Distinct, 1 batch", "Distinct, 16 batches", "Bag length", "Step time")
    for power in (3, 5, 7):
        for exponent in (0, 0.4, 0.8, 1.05, 1.2):
            compare(f"Zipf {exponent}, 1e{power} rows", *zipf_case(10**power, exponent))
    for name, real in real_cases(folder) if folder else ():
        compare(name, *real)


if __name__ == "__main__":
    main()
