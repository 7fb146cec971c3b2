"""Checking that a workload's fields agree with each other."""

import math
import warnings
from collections.abc import Iterator, Sequence

from recloom.workload import completion
from recloom.workload.fields import DataConfig, IndicesParams, Reuse

_ROUNDING = 1e-4  # FBGEMM keeps probabilities as float32, and measurements have six digits


def given_problems(config: DataConfig) -> Iterator[str]:
    """Yield what stops the missing lists from being filled in. Only the first one is to be read."""
    per_feature = {
        "Es": config.Es,
        "Ds": config.Ds,
        "feature_table_map": config.feature_table_map,
        "batch_params.Bs": config.batch_params.Bs,
        "pooling_params.Ls": config.pooling_params.Ls,
        "indices_params_list": config.indices_params_list,
        "recloom.features": config.recloom.features,
    }
    for name, values in per_feature.items():
        if values and len(values) != config.T:
            yield f"{name} has {len(values)} entries, but T is {config.T}. Give one per feature."
    if not (config.batch_params.B or config.batch_params.Bs):
        yield "batch_params.B is 0. Give a batch size of at least 1."
    yield from _hitter_problems("indices_params", config.indices_params)

    specs, table_map = config.embedding_specs, config.feature_table_map
    if specs and not table_map and len(specs) != config.T:
        yield (
            f"embedding_specs has {len(specs)} tables, but T is {config.T}. Say which table each "
            "feature reads in feature_table_map."
        )
    table_map = table_map or tuple(range(config.T))
    tables = len(specs) or len(set(table_map))
    for feature, table in enumerate(table_map):
        if table >= tables:
            yield (
                f"feature_table_map[{feature}] is {table}, but the tables are numbered 0 to "
                f"{tables - 1}."
            )
    for table in sorted(set(range(tables)) - set(table_map)):
        yield f"feature_table_map maps no feature to embedding_specs[{table}]. Remove that table."
    if (named := len(config.recloom.tables)) not in (0, tables):
        yield f"recloom.tables has {named} entries for {tables} tables. Give one per table."

    for column, (name, values) in enumerate((("Es", config.Es), ("Ds", config.Ds))):
        source = {t: (f"embedding_specs[{t}] says", spec[column]) for t, spec in enumerate(specs)}
        for feature, (value, table) in enumerate(zip(values, table_map, strict=False)):
            own = f"{name}[{feature}], of the same table in feature_table_map, is"
            other, expected = source.setdefault(table, (own, value))
            if value != expected:
                yield f"{name}[{feature}] is {value}, but {other} {expected}. Make them the same."


def complete_problems(config: DataConfig) -> Iterator[str]:
    """Yield what is wrong once every list is there."""
    if config.max_indices not in (None, last := sum(config.Es) - 1):
        yield f"max_indices is {config.max_indices}, but Es gives {last}. Set it to null."
    names = [table.name for table in config.recloom.tables]
    if len(set(names)) < len(names):
        yield "recloom.tables has two tables of one name. Give each its own."
    if config.indices_params.index_dtype == "torch.int32" and max(config.Es) > 2**31:
        yield (
            f"indices_params.index_dtype is torch.int32, which cannot reach the {max(config.Es):,} "
            "rows in Es. Use torch.int64."
        )
    for f, (params, rows) in enumerate(zip(config.indices_params_list, config.Es, strict=True)):
        name, details = f"indices_params_list[{f}]", config.recloom.features[f]
        yield from _hitter_problems(name, params)
        if len(params.heavy_hitters) > rows:
            yield f"{name}.heavy_hitters has more entries than Es[{f}] has rows, {rows}. Cut it."
        for dtype in ("index_dtype", "offset_dtype"):
            if getattr(params, dtype) != getattr(config.indices_params, dtype):
                yield f"{name}.{dtype} is not that of indices_params. Make them the same."
        empty = details.lengths and not any(length for length, _ in details.lengths)
        if empty and config.pooling_params.Ls[f]:
            yield (
                f"recloom.features[{f}].lengths has only empty bags, but pooling_params.Ls[{f}] "
                "is not 0. Set those lengths to []."
            )
        if details.reuse is not None:
            yield from _reuse_problems(f"recloom.features[{f}].reuse", details.reuse, rows)


def _hitter_problems(name: str, params: IndicesParams) -> Iterator[str]:
    if (total := sum(params.heavy_hitters)) > 1 + _ROUNDING:
        yield f"{name}.heavy_hitters add up to {total:g}. As probabilities, they can reach only 1."


def _reuse_problems(name: str, reuse: Reuse, rows: int) -> Iterator[str]:
    fix = "Restore the file, or set that reuse to null."
    if any(count < 1 for count, _ in reuse.repeats):
        yield f"{name}.repeats has rows with less than one lookup. {fix}"
    lengths = [1, *(length for length, _ in reuse.windows)]
    if lengths != sorted(set(lengths)):
        yield f"{name}.windows must have rising numbers of batches, above 1. {fix}"
    distinct = max([sum(own for _, own in reuse.repeats), *(own for _, own in reuse.windows)])
    if distinct > rows * (1 + _ROUNDING):
        yield f"{name} counts {distinct:,.0f} distinct rows, but Es gives the table {rows:,}. {fix}"


def warn_of_overruled_fields(config: DataConfig) -> None:
    """FBGEMM's own tools write these, so they are no error; but one may be a user's edit."""
    for problem, source in _overruled(config):
        warnings.warn(f"The workload's {problem} {source}. {source} decides.", stacklevel=1)


def _overruled(config: DataConfig) -> Iterator[tuple[str, str]]:
    batch, pooling = config.batch_params, config.pooling_params
    tables = completion.table_fields(config.embedding_specs, config.feature_table_map)
    sizes, length = completion.batch_params(batch.Bs), completion.mean_length(batch.Bs, pooling.Ls)
    means: list[tuple[str, int, int, str, Sequence[float]]] = [
        ("E", config.E, tables["E"], "Es", config.Es),
        ("D", config.D, tables["D"], "Ds", config.Ds),
        ("batch_params.B", batch.B, sizes.B, "Bs", batch.Bs),
        ("pooling_params.L", pooling.L, length, "Ls", pooling.Ls),
    ]
    # Other writers average in other ways. Only in a recording is every difference an edit.
    recorded = config.recloom.batches > 0
    for name, mean, exact, source, values in means:
        possible = math.floor(min(values)) <= mean <= max(1, math.ceil(max(values)))
        if not (mean == exact if recorded else possible):
            yield f"{name} is {mean}, which is not a mean of", source
    if recorded and config.mixed_dim != tables["mixed_dim"]:
        yield "mixed_dim does not agree with", "Ds"
    if recorded and batch.sigma_B != sizes.sigma_B:
        yield "batch_params.sigma_B does not agree with", "Bs"
    if recorded and config.indices_params not in config.indices_params_list:
        yield "indices_params is not an entry of", "indices_params_list"
