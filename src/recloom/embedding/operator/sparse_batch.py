"""A batch of id lists, keyed by feature name."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from recloom._torch import private
from recloom.embedding.operator.inputs import check_batch_sizes, check_integer_dtype, check_vector
from recloom.errors import suggest


@dataclass(frozen=True, eq=False)
class SparseBatch:
    """The bags of several features, in the operator's layout.

        SparseBatch.from_lists({"user": [[7], [9]], "history": [[1, 2, 3], []]})

    Args:
        keys: The features' names, in the order in which their bags are stored.
        indices: Every id, ordered by feature and then by sample.
        offsets: Where each bag starts, and last the number of ids.
        weights: A factor for each id.
        batch_sizes: Each feature's number of bags, where they differ.
    """

    keys: Sequence[str]
    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    batch_sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not self.keys or len(set(self.keys)) != len(self.keys):
            raise ValueError(f"keys must name each feature once, got {list(self.keys)}.")

    @classmethod
    def from_lists(
        cls,
        bags: Mapping[str, Sequence[Sequence[int]]],
        *,
        index_dtype: torch.dtype = torch.int64,
        offset_dtype: torch.dtype = torch.int64,
    ) -> "SparseBatch":
        """Build a batch from each feature's list of bags."""
        flat = [bag for feature in bags.values() for bag in feature]
        ids = [id for bag in flat for id in bag]
        indices = torch.tensor(ids) if ids else torch.empty(0, dtype=torch.int64)
        offsets = torch.tensor([0, *itertools.accumulate(len(bag) for bag in flat)])
        sizes = [len(feature) for feature in bags.values()]
        batch = cls(tuple(bags), indices, offsets, None, sizes if len(set(sizes)) > 1 else None)
        return batch.to(index_dtype=index_dtype, offset_dtype=offset_dtype)

    @classmethod
    def _from_keyed_jagged(cls, jagged: Any) -> "SparseBatch":
        """View a TorchRec `KeyedJaggedTensor`, without importing TorchRec."""
        sizes = jagged.stride_per_key() if jagged.variable_stride_per_key() else None
        offsets = jagged.offsets()
        return cls(jagged.keys(), jagged.values(), offsets, jagged.weights_or_none(), sizes)

    def to(
        self,
        device: torch.device | str | None = None,
        *,
        index_dtype: torch.dtype | None = None,
        offset_dtype: torch.dtype | None = None,
    ) -> "SparseBatch":
        """Move or convert the batch. A value that the new dtype cannot hold is an error."""
        return replace(
            self,
            indices=_convert("indices", self.indices, index_dtype).to(device),
            offsets=_convert("offsets", self.offsets, offset_dtype).to(device),
            weights=None if self.weights is None else self.weights.to(device),
        )

    def select(self, keys: Sequence[str]) -> "SparseBatch":
        """These features, in this order."""
        if tuple(keys) == tuple(self.keys):
            return self
        is_traced = torch.compiler.is_compiling()
        if (
            not is_traced
            and (ready := vars(self).get("_ahead", {}).pop(tuple(keys), None)) is not None
        ):
            return cast(SparseBatch, ready)
        places = {key: place for place, key in enumerate(self.keys)}
        for key in keys:
            if key not in places:
                raise KeyError(f"The batch has no feature {key!r}. {suggest(key, places)}")
        chosen = [places[key] for key in keys]
        if is_traced:
            return self._traced_select(keys, chosen)
        sizes, firsts, bounds = self._boundaries()

        def gather(values: torch.Tensor) -> torch.Tensor:
            return torch.cat([values[bounds[place] : bounds[place + 1]] for place in chosen])

        lengths = self.offsets.diff()
        lengths = torch.cat(
            [lengths.new_zeros(1)] + [lengths[firsts[p] : firsts[p + 1]] for p in chosen]
        )
        return SparseBatch(
            tuple(keys),
            gather(self.indices),
            lengths.cumsum(0, dtype=lengths.dtype),
            None if self.weights is None else gather(self.weights),
            None if self.batch_sizes is None else [sizes[place] for place in chosen],
        )

    def _traced_select(self, keys: Sequence[str], chosen: list[int]) -> "SparseBatch":
        sizes = None if self.batch_sizes is None else list(self.batch_sizes)
        places, offsets = _select(
            self.offsets, self.indices.shape[0], len(self.keys), chosen, sizes
        )
        return SparseBatch(
            tuple(keys),
            self.indices.index_select(0, places),
            offsets,
            None if self.weights is None else self.weights.index_select(0, places),
            None if sizes is None else [sizes[place] for place in chosen],
        )

    def _select_ahead(self, keys: Sequence[str]) -> "SparseBatch":
        """The next `select` of these gives the same tensors, by which a prefetch is recognised."""
        if (selected := self.select(keys)) is not self:
            vars(self).setdefault("_ahead", {})[tuple(keys)] = selected
        return selected

    def _boundaries(self) -> tuple[list[int], list[int], list[int]]:
        """Each feature's number of bags, first bag and first id; the last two end with totals."""
        check_vector("indices", self.indices, self.indices.device)
        check_vector("offsets", self.offsets, self.indices.device)
        found = check_batch_sizes(len(self.keys), len(self.offsets), self.batch_sizes)
        sizes = [found] * len(self.keys) if isinstance(found, int) else found
        firsts = [0, *itertools.accumulate(sizes)]
        bounds, ids = self.offsets[firsts].tolist(), len(self.indices)
        # Slicing would hide these faults from the operator's own checks.
        if bounds[0] != 0 or bounds[-1] != ids or bounds != sorted(bounds):
            raise ValueError(
                f"The features {list(self.keys)} begin and end at offsets {bounds}. Offsets must "
                f"start at 0, never fall, and end at the number of ids, {ids}."
            )
        if self.weights is not None and self.weights.shape != self.indices.shape:
            raise ValueError(f"weights must hold one float for each of the {ids} ids.")
        return sizes, firsts, bounds


@torch.library.custom_op(
    "recloom::select_features",
    mutates_args=(),
    schema="(Tensor offsets, SymInt ids, int features, int[] chosen, SymInt[]? batch_sizes) -> "
    "(Tensor, Tensor)",
)
def _select(offsets: torch.Tensor, ids: int, features: int, chosen: list[int], sizes: Any) -> Any:
    """Give the places of some features' ids, and their offsets."""
    places, keys = torch.arange(ids, device=offsets.device), [*map(str, range(features))]
    own = SparseBatch(keys, places, offsets, None, sizes).select([keys[x] for x in chosen])
    return own.indices, own.offsets.clone()


@_select.register_fake
def _(offsets: torch.Tensor, ids: Any, features: int, chosen: list[int], sizes: Any) -> Any:
    sizes = sizes or [(offsets.shape[0] - 1) // features] * features
    if len(chosen) < features:
        ids = torch.library.get_ctx().new_dynamic_size()
    entries = sum(sizes[place] for place in chosen) + 1
    return offsets.new_empty(ids, dtype=torch.int64), offsets.new_empty(entries)


def _parts(batch: SparseBatch) -> tuple[list[tuple[Any, Any]], list[Any]]:
    names = ["indices", "offsets"] + ["weights"] * (batch.weights is not None)
    sizes = batch.batch_sizes
    parts = [(private.GetAttrKey(name), getattr(batch, name)) for name in names]
    return parts, [list(batch.keys), None if sizes is None else list(sizes)]


def _flattened(batch: SparseBatch) -> tuple[list[Any], list[Any]]:
    parts, rest = _parts(batch)
    return [tensor for _, tensor in parts], rest


def _unflattened(tensors: Iterable[Any], rest: list[Any]) -> SparseBatch:
    indices, offsets, *weights = tensors
    return SparseBatch(tuple(rest[0]), indices, offsets, next(iter(weights), None), rest[1])


# So that a batch can be an input of an exported program, and be saved with it as its example.
private.register_container(
    SparseBatch,
    _flattened,
    _unflattened,
    serialized_type_name="recloom.embedding.SparseBatch",
    flatten_with_keys_fn=_parts,
)
torch.serialization.add_safe_globals([SparseBatch])


def _convert(name: str, values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None:
        return values
    check_integer_dtype(name, values.dtype)
    converted = values.to(check_integer_dtype(f"The new dtype of {name}", dtype))
    if dtype.itemsize < values.itemsize and (lost := (converted != values).nonzero()).numel():
        position = int(lost[0])
        raise ValueError(
            f"{name}[{position}] is {int(values[position])}, which does not fit {dtype}. "
            "Keep torch.int64."
        )
    return converted
