"""Nested Python values as JSON and a set of tensors, so that loading them runs no code."""

import base64
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from recloom._torch import private

_LARGE = 1 << 16  # elements
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {"dict": dict, "Counter": Counter}


def encode(value: Any, tensors: dict[str, torch.Tensor], path: str = "") -> Any:
    """Each value that JSON lacks becomes `[kind, content]`. Tensors are named by their place."""

    def inner(key: object, item: Any) -> Any:
        return encode(item, tensors, f"{path}/{key}" if path else str(key))

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            parts = [*private.uncoalesced_parts(value), list(value.shape)]
            return ["sparse", inner("sparse", parts)]
        name = path
        while name in tensors:  # keys such as 1 and "1"
            name += "'"
        tensors[name] = value
        return ["tensor", name]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["numpy", inner("array", torch.from_numpy(np.array(value)))]
    if kind in (dict, OrderedDict, Counter):
        entries = [[inner("key", key), inner(key, item)] for key, item in value.items()]
        return ["Counter" if kind is Counter else "dict", entries]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [inner(*entry) for entry in enumerate(value)]]
    if kind is torch.Size:
        return inner("size", tuple(value))
    if kind is deque:
        return ["deque", inner("items", [list(value), value.maxlen])]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    raise TypeError(
        f"Cannot save {path}, which is of type {kind.__name__}. Keep state as numbers, text, "
        "tensors and arrays, in plain lists, tuples, sets and dictionaries."
    )


def decode(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(k, tensors): decode(v, tensors) for k, v in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, tensors) for item in content)
    readers: dict[str, Callable[[Any], Any]] = {
        "tensor": tensors.__getitem__,
        "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
        "numpy": lambda tensor: tensor.numpy().copy()[()],
        "deque": lambda parts: deque(*parts),
        "bytes": base64.b64decode,
        "path": Path,
    }
    return readers[kind](decode(content, tensors))


def copied(value: Any, *, large: bool = True) -> Any:
    """Return a deep copy of what `encode` takes. Unless `large`, big tensors are shared."""
    tensors: dict[str, torch.Tensor] = {}
    plain = encode(value, tensors)
    copies = {k: x.detach().clone() for k, x in tensors.items() if large or x.numel() < _LARGE}
    return decode(plain, tensors | copies)
