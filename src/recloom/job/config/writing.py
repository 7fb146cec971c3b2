"""Writing a config as commented TOML."""

from collections.abc import Mapping
from typing import Any

import tomli_w
from pydantic import BaseModel

from recloom.features.kinds import in_words
from recloom.features.roles.catalog import ROLES
from recloom.job.config.stages import SECTIONS, ModelSections
from recloom.tasks.catalog import TASKS

_COMMENT_COLUMN = 34


def config_text(config: ModelSections, reasons: Mapping[str, str] | None = None) -> str:
    """`reasons` say, by column, why it has its role."""
    lines = [_entry("version", config.version), "", *_section("data", config.data), ""]
    lines += ["[labels]", f"# Each is {in_words(TASKS)}."]
    for name, label in config.labels.items():
        options = {"kind": label.kind} | label.model_dump(exclude_defaults=True)
        lines.append(_entry(name, options if len(options) > 1 else label.kind))
    lines += ["", "[columns]", f"# Each is {in_words(ROLES)}."]
    for name, column in config.columns.items():
        options = {"role": column.role} | column.model_dump(exclude_defaults=True)
        # If these were left out, they would be inferred again.
        options |= column.model_dump(include=set(column.kind.inferred_options))
        value = options if len(options) > 1 else column.role
        lines.append(_entry(name, value, (reasons or {}).get(name)))
    for title in SECTIONS:
        if title != "data" and title in type(config).model_fields:
            lines += ["", *_section(title, getattr(config, title))]
    return "\n".join(lines) + "\n"


def _section(title: str, section: BaseModel) -> list[str]:
    fields, values = SECTIONS[title].model_fields.items(), section.model_dump()
    return [f"[{title}]", *(_entry(key, values[key], field.description) for key, field in fields)]


def _entry(key: str, value: Any, comment: str | None = None) -> str:
    line = f"{tomli_w.dumps({key: 0}).removesuffix('0' + chr(10))}{_inline(value)}"
    if comment is None:
        return line
    # A comment may quote a file, whose line breaks must not end it.
    return f"{line:<{_COMMENT_COLUMN}} # {''.join(c if c.isprintable() else ' ' for c in comment)}"


def _inline(value: Any) -> str:
    """tomli_w quotes and escapes, but would spread lists and tables over several lines."""
    if isinstance(value, dict):
        entries = ", ".join(_entry(key, item) for key, item in value.items())
        return f"{{ {entries} }}" if entries else "{}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
