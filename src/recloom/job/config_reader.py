"""Building a config from a TOML file, `--set` and flags, with errors that name the key."""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from recloom.data.settings import Column
from recloom.errors import UserError, suggest
from recloom.job.config import CONFIG_VERSION, Config, RunSettings

Key = tuple[str, ...]

_SECTIONS: dict[str, type[BaseModel]] = {
    name: type(field.default)
    for name, field in Config.model_fields.items()
    if isinstance(field.default, BaseModel)
}


def read_config(
    path: Path | None = None,
    assignments: Iterable[str] = (),
    flags: Mapping[str, Any] | None = None,
    base: Mapping[str, Any] | None = None,
) -> Config:
    """In rising rank: `base`, the file, `key=value`, and `flags` (by dotted key; None if unset)."""
    values = dict(base or {})
    for title, section in ({} if path is None else _read_file(path)).items():
        merges = isinstance(section, dict) and isinstance(values.get(title), dict)
        values[title] = values[title] | section if merges else section
    for assignment in assignments:
        _assign(values, *_parse_assignment(assignment))
    for key, value in (flags or {}).items():
        if value is not None:
            _assign(values, tuple(key.split(".")), value)
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error.errors())) from None


def check_reading_only(assignments: Iterable[str]) -> None:
    """Refuse a `--set` that would change a trained model rather than how files are read."""
    for assignment in assignments:
        match _parse_assignment(assignment)[0]:
            case ("data", "delimiter" | "header" | "quotes") | ("metrics", _):
                pass
            case ("columns", _, "separator" | "decimal" | "words"):
                pass
            case _:
                raise UserError(
                    f"--set {assignment} cannot change a trained run. Here it takes "
                    "data.delimiter, data.header, data.quotes, a column's separator, decimal or "
                    "words, and the metrics settings."
                )


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. `recloom init` prints a config.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(version := values.get("version"), int) and version > CONFIG_VERSION:
        raise UserError(f"{path} has config version {version}. Upgrade Recloom to read it.")
    # A config means the same files from whichever folder it is used.
    data = values.get("data")
    for key in ("train", "valid"):
        if isinstance(data, dict) and isinstance(files := data.get(key), list):
            data[key] = [str(path.parent / f) if isinstance(f, str) else f for f in files]
    training = values.get("training")
    if isinstance(training, dict) and isinstance(run := training.get("init_from"), str) and run:
        training["init_from"] = str(path.parent / run)
    return values


def _parse_assignment(assignment: str) -> tuple[Key, Any]:
    match = re.fullmatch(r"""((?:"(?:\\.|[^"\\])*"|[^="])+)=(.*)""", assignment, re.DOTALL)
    if match is None:
        raise UserError(f"--set takes key=value, as in model.dim=32; got {assignment!r}.")
    key, text = _parse_key(match[1].strip()), match[2]
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a shell would strip the quotes from text
        return key, text


def _parse_key(text: str) -> Key:
    try:
        nested, key = tomllib.loads(f"{text} = 0"), []
    except tomllib.TOMLDecodeError:  # such as a column's name with a space, unquoted
        return tuple(text.split("."))
    while isinstance(nested, dict) and nested:
        [(part, nested)] = nested.items()
        key.append(part)
    return tuple(key) or (text,)  # TOML takes a key that starts with # for a comment


def _assign(values: dict[str, Any], key: Key, value: Any) -> None:
    if key[0] == "columns" and len(key) == 2 and isinstance(value, str):
        key = (*key, "role")  # keeps the column's other options
    for depth, part in enumerate(key[:-1]):
        if key[0] == "columns" and depth == 1 and isinstance(values.get(part), str):
            values[part] = {"role": values[part]}
        if not isinstance(values.setdefault(part, {}), dict):
            raise UserError(f"Cannot set {'.'.join(key)}: {part} is a value, not a section.")
        values = values[part]
    values[key[-1]] = value


def _explain(problems: Sequence[Mapping[str, Any]]) -> str:
    # An unknown key goes first, since a misspelling also causes other complaints.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    place = tuple(map(str, problem["loc"]))
    if place[:2] == ("run", "hooks"):
        return f"run.hooks must be a list of hooks. {RunSettings.model_fields['hooks'].description}"
    if problem["type"] == "extra_forbidden":
        return _unknown_key(place, problem["input"])
    place = place[:3] if place[0] == "columns" else place[:2]
    key = ".".join(place)
    if problem["type"] == "missing":
        return f"{key} is missing. Set it to 'id', 'number', 'list' or 'ignored'."
    # A setting that takes either of two types has a complaint for each.
    own = [p["msg"] for p in problems if tuple(map(str, p["loc"][: len(place)])) == place]
    wanted = " or ".join(
        dict.fromkeys(re.sub("^(Input should be|Value error,) ", "", m) for m in own)
    )
    wanted = re.sub(r"a valid dictionary( or instance of \w+)?", "a section", wanted)
    wanted = wanted.replace("a valid list", 'a list in brackets, as in [64, 32] or ["a", "b"]')
    wanted = wanted.replace("a valid boolean", "true or false, in lower case,").rstrip(",")
    verb = "" if problem["type"] == "value_error" else "it must be "
    return f"{key} cannot be {problem['input']!r}: {verb}{wanted}."


def _unknown_key(place: Key, value: Any) -> str:
    key = ".".join(place)
    if place[0] == "columns":
        return (
            f"Unknown setting {key!r}. {suggest(place[-1], Column.model_fields)} "
            """A column's name that has a dot needs quotes, as in 'columns."a.b"=id'."""
        )
    homes = {
        name: f"{part}.{name}" for part, kind in _SECTIONS.items() for name in kind.model_fields
    }
    if place[-1] in homes:
        hint = f"Did you mean {homes[place[-1]]!r}?"
    elif len(place) == 1 and isinstance(value, dict):
        hint = suggest(key, [*_SECTIONS, "columns"])
    else:
        near = {name: full for name, full in homes.items() if full.startswith(f"{place[0]}.")}
        hint = suggest(place[-1], near or homes, show=homes.__getitem__)
    return f"Unknown setting {key!r}. {hint}"
