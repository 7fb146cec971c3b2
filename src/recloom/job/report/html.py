"""The parts of a page. Every piece of text passes through `escape`."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

_SHORT = 14  # A longer cell may be broken into lines.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(name: str, parts: Iterable[str]) -> str:
    style, body = (
        resources.files(__package__).joinpath("style.css").read_text("utf-8"),
        "\n".join(parts),
    )
    name = escape(name.encode(errors="replace").decode())
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{name}: Recloom report</title>\n<style>\n{style}</style>\n"
        f"<body>\n<h1>{name}</h1>\n{body}\n</body>\n</html>\n"
    )


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def note(text: str) -> str:
    return f'<p class="muted">{escape(text)}</p>'


def figures(*figures: str, paired: bool = False) -> str:
    return f'<div class="figures{" paired" * paired}">{"".join(figures)}</div>'


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        marks = (' class="text"' * (len(cell) > _SHORT or " to " in cell) for cell in cells)
        own = (f"<{tag}{x}>{escape(cell)}</{tag}>" for x, cell in zip(marks, cells, strict=True))
        return f"<tr>{''.join(own)}</tr>\n"

    body = "".join(row("td", cells) for cells in rows)
    return f'<div class="card"><table>\n{row("th", titles)}{body}</table></div>'


def fixed(value: float | None) -> str:
    return "undefined" if value is None or math.isnan(value) else f"{value:.4f}"
