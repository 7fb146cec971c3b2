"""The fields of a workload. All but `recloom` are those of FBGEMM's `TBEDataConfig`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer

VERSION = 1
MAX_FEATURES = 100_000
_LARGEST = 2**53  # beyond which floats no longer count exactly


def _whole(value: Any) -> Any:
    """FBGEMM writes some whole numbers as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Natural = Annotated[int, Field(strict=True, ge=0, le=_LARGEST), BeforeValidator(_whole)]
Count = Annotated[Natural, Field(ge=1)]
Amount = Annotated[float, Field(strict=True, ge=0, le=_LARGEST)]
Positive = Annotated[Amount, Field(gt=0)]
Flag = Annotated[bool, Field(strict=True)]
Shape = Literal["normal", "uniform"]
IntegerType = Annotated[
    Literal["torch.int32", "torch.int64"],
    # FBGEMM writes "None" for a dtype that was left at its default.
    BeforeValidator(lambda value: "torch.int64" if value in (None, "None") else value),
]
# FBGEMM's null for a list. A workload fills each such list in from the other fields.
_OR_EMPTY = BeforeValidator(lambda value: () if value is None else value)
# Pairs of a value and how many have it.
Histogram = tuple[tuple[Amount, Positive], ...]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class BatchParams(Part):
    B: Natural
    sigma_B: Natural | None = None
    vbe_distribution: Shape | None = None
    vbe_num_ranks: Count | None = None
    Bs: Annotated[tuple[Count, ...], _OR_EMPTY] = ()


class PoolingParams(Part):
    L: Natural
    sigma_L: Natural | None = None
    length_distribution: Shape | None = None
    Ls: Annotated[tuple[Amount, ...], _OR_EMPTY] = ()


class IndicesParams(Part):
    """The hottest rows' chances. Each later rank k has one in proportion to (k + q) ** -s."""

    heavy_hitters: tuple[Amount, ...] = ()
    # Within these limits, no power of a rank leaves the range of a float.
    zipf_q: Annotated[Amount, Field(ge=1e-9)] = 1.0
    zipf_s: Annotated[Amount, Field(le=16)]
    index_dtype: IntegerType = "torch.int64"
    offset_dtype: IntegerType = "torch.int64"


class DynamicDetails(Part):
    """Such a table's rows are its capacity and the shared one."""

    admit_after: Annotated[int, Field(strict=True, ge=1, le=255)] = 1
    evict: Literal["lru", "lfu"] = "lru"
    ttl: Annotated[int, Field(strict=True, ge=1, le=2**30)] | None = None


class TableDetails(Part):
    name: Annotated[str, Field(strict=True, pattern=r"^[^._][^.]*$")]
    pooling: Literal["sum", "mean", "none"] = "sum"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    dynamic: DynamicDetails | None = None

    @model_serializer(mode="wrap")
    def _as_released(self, usual: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """A plain table is written as it was before there were others."""
        return {key: value for key, value in usual(self).items() if value is not None}


class Reuse(Part):
    """How often a feature's rows come back, as measured."""

    repeats: Annotated[Histogram, Field(min_length=1)]  # (lookups in one batch, rows with so many)
    windows: tuple[tuple[Positive, Positive], ...] = ()  # (batches in a row, their distinct rows)
    overlap: Amount = 0.0  # rows of a batch that the table's earlier features read too


class FeatureDetails(Part):
    lengths: Histogram = ()  # (ids in a bag, share of the bags)
    reuse: Reuse | None = None


class Details(Part):
    """What FBGEMM's fields cannot say. Its loader ignores this one."""

    version: Literal[1] = 1
    batches: Natural = 0  # that were recorded
    tables: tuple[TableDetails, ...] = ()
    features: tuple[FeatureDetails, ...] = ()


class DataConfig(Part):
    T: Annotated[Count, Field(le=MAX_FEATURES)]
    E: Count
    D: Count
    mixed_dim: Flag = False
    weighted: Flag = False
    use_cpu: Flag = True
    Es: Annotated[tuple[Count, ...], _OR_EMPTY] = ()
    Ds: Annotated[tuple[Count, ...], _OR_EMPTY] = ()
    max_indices: Natural | None = None
    embedding_specs: Annotated[tuple[tuple[Count, Count], ...], _OR_EMPTY] = ()
    feature_table_map: Annotated[tuple[Natural, ...], _OR_EMPTY] = ()
    batch_params: BatchParams
    pooling_params: PoolingParams
    indices_params: IndicesParams
    indices_params_list: Annotated[tuple[IndicesParams, ...], _OR_EMPTY] = ()
    recloom: Details = Details()
