"""A description of embedding traffic, and what can be made from it."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError, model_validator

from recloom._io.files import write_text
from recloom.embedding import BatchedEmbedding, DynamicTable, Table
from recloom.errors import UserError, is_whole_number
from recloom.workload import completion, consistency, files, generation, memory, zipf
from recloom.workload.fields import DataConfig


class Workload(DataConfig):
    """The tables of an operator and the statistics of its lookups, without any id.

    Its fields are those of FBGEMM's `TBEDataConfig`. Lists that are left out are filled in from
    the means, so `Es`, `Ds`, `embedding_specs`, `feature_table_map`, `batch_params.Bs`,
    `pooling_params.Ls` and `indices_params_list` are always there.
    """

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for problem in consistency.given_problems(self):
            raise ValueError(problem)
        vars(self).update(completion.completed(self))  # the fields are frozen
        for problem in consistency.complete_problems(self):
            raise ValueError(problem)
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file of Recloom's, or of FBGEMM's in any of its layouts."""
        try:
            workload = cls.model_validate(files.read(Path(path)))
        except ValidationError as error:
            raise UserError(f"{path}: {files.explain(error)}") from None
        consistency.warn_of_overruled_fields(workload)
        return workload

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that FBGEMM reads too."""
        fields = self.model_dump()
        # FBGEMM refuses a 0 in these. The lists overrule the first two.
        fields["batch_params"]["B"] = self.batch_params.B or 1
        fields["pooling_params"]["L"] = self.pooling_params.L or 1
        for params in (fields["indices_params"], *fields["indices_params_list"]):
            params["zipf_s"] = params["zipf_s"] or zipf.FLATTEST
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(path), files.as_text(fields) + "\n")

    @property
    def batch_sizes(self) -> tuple[int, ...] | None:
        """What the operator takes as `batch_sizes`: None, unless the features' sizes differ."""
        sizes = self.batch_params.Bs
        return sizes if len(set(sizes)) > 1 else None

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(
            Table(own.name, rows, dim, own.pooling, dtype=getattr(torch, own.dtype))
            if own.dynamic is None
            else DynamicTable(
                own.name,
                max(rows - 1, 1),
                dim,
                own.pooling,
                dtype=getattr(torch, own.dtype),
                **dict(own.dynamic),
            )
            for own, (rows, dim) in zip(self.recloom.tables, self.embedding_specs, strict=True)
        )

    def operator(self) -> BatchedEmbedding:
        """Return a new operator with these tables, shared among the features as they were."""
        need = memory.table_bytes(self)
        memory.require(need, "The tables", "Make them smaller with scaled(rows=...).")
        index_dtype, offset_dtype = generation.dtypes(self)
        return BatchedEmbedding(
            self.tables, self.feature_table_map, index_dtype=index_dtype, offset_dtype=offset_dtype
        )

    def batches(self, count: int, seed: int = 0) -> Iterator[generation.Batch]:
        """`(indices, offsets, weights)` for the operator. One seed always gives the same ones."""
        for name, value in (("count", count), ("seed", seed)):
            if not is_whole_number(value, 0, or_bool=True):
                raise ValueError(f"{name} must be a whole number, 0 or more; got {value!r}.")
        need = memory.generation_bytes(self)
        memory.require(need, "A batch's ids", "Make it smaller with scaled(batch=...).")
        return itertools.islice(generation.Generator(self, seed), count)

    def scaled(self, *, rows: float = 1, batch: float = 1) -> Self:
        """Return the same traffic with every table's rows, or every batch size, multiplied.

        A table whose size changes follows its fitted distribution, to its new end.
        """
        for name, factor in (("rows", rows), ("batch", batch)):
            if not 0 < factor <= 1e9:
                raise UserError(f"The factor for {name} must be in (0, 1e9], got {factor}.")
        fields: dict[str, Any] = dict(self)
        if rows != 1:
            specs = [(max(1, round(own * rows)), dim) for own, dim in self.embedding_specs]
            fields |= completion.table_fields(specs, self.feature_table_map)
            resized = [old != new for old, new in zip(self.Es, fields["Es"], strict=True)]
            features = tuple(
                own.model_copy(update={"reuse": None}) if changed else own
                for own, changed in zip(self.recloom.features, resized, strict=True)
            )
            fields["recloom"] = self.recloom.model_copy(update={"features": features})
            fields["indices_params_list"] = [
                *map(zipf.resized, self.indices_params_list, self.Es, fields["Es"])
            ]
            if self.indices_params in self.indices_params_list:
                busiest = self.indices_params_list.index(self.indices_params)
                fields["indices_params"] = fields["indices_params_list"][busiest]
        try:
            if batch != 1:
                sizes = [max(1, round(size * batch)) for size in self.batch_params.Bs]
                fields["batch_params"] = completion.batch_params(sizes)
                length = completion.mean_length(sizes, self.pooling_params.Ls)
                fields["pooling_params"] = self.pooling_params.model_copy(update={"L": length})
            return self.model_validate(fields)
        except ValidationError as error:
            raise UserError(f"After scaling, {files.explain(error)}") from None
