"""A workload as JSON text, with errors that name the field."""

import json
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from recloom.errors import UserError, suggest
from recloom.workload.fields import VERSION, DataConfig

_MAX_BYTES = 256 << 20
_ORIGIN = "Give a file from --record-workload, or FBGEMM's TBEDataConfig as JSON."
# FBGEMM's reporter once wrote these lists at the top level.
_MOVED = {"Bs": "batch_params", "Ls": "pooling_params"}


def read(path: Path) -> dict[str, Any]:
    """The file's fields, in today's layout."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"{path} is not a file. {_ORIGIN}") from None
    if len(data) > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES >> 20} MiB, which no workload is. {_ORIGIN}")
    try:
        fields = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). {_ORIGIN}") from None
    if not isinstance(fields, dict) or not fields.keys() & DataConfig.model_fields.keys():
        raise UserError(f"{path} is not a workload. {_ORIGIN}")
    details = fields.get("recloom")
    version = details.get("version") if isinstance(details, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{path} has workload format {version}. Upgrade Recloom to read it.")
    for name, home in _MOVED.items():
        values, section = fields.pop(name, None), fields.get(home)
        if values is not None and isinstance(section, dict):
            if section.get(name) not in (None, values):
                raise UserError(f"{path}: {name} and {home}.{name} differ. Keep only one.")
            section[name] = values
    for name in sorted(fields.keys() - DataConfig.model_fields.keys()):
        hint = suggest(name, DataConfig.model_fields)
        warnings.warn(f"{path}: the unknown field {name!r} is ignored. {hint}", stacklevel=3)
        del fields[name]
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} is given twice")
    return fields


def explain(error: ValidationError) -> str:
    # An unknown field goes first, since a misspelling also leaves one missing.
    problem: Mapping[str, Any] = min(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    field = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in problem["loc"])[1:]
    if problem["type"] == "missing":
        return f"{field} is missing. Add it."
    if problem["type"] == "extra_forbidden":
        return f"{field!r} is not a field of a workload. Check its spelling, or remove it."
    wanted = {
        "model_type": "it must be an object, in braces",
        "tuple_type": "it must be a list, in brackets",
        "string_pattern_mismatch": "it must have no dot, and not start with an underscore",
    }.get(problem["type"], problem["msg"].replace("Input should", "it must"))
    return f"{field} cannot be {json.dumps(problem['input'])[:60]}: {wanted}."


def as_text(value: Any, indent: str = "") -> str:
    """Indented JSON with each list of numbers on one line, which `json` has no option for."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines, ends = [f"{json.dumps(k)}: {as_text(v, inner)}" for k, v in value.items()], "{}"
    elif isinstance(value, tuple) and value and isinstance(value[0], dict):
        lines, ends = [as_text(item, inner) for item in value], "[]"
    else:
        return json.dumps(value)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"
