"""The chart on the benchmarks page, drawn from that page's tables so that the two cannot differ."""

import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
# A bar's title, how its table row begins, and which of that row's ratios it shows.
BARS = [
    ("DLRM step, multihot, over TorchRec", "| dlrm-multihot |", 0),
    ("DLRM step, kaggle, over TorchRec", "| dlrm-kaggle |", 0),
    ("DLRM step on two ranks, over TorchRec", "| Recloom |", 0),
    ("Encoding a TSV file, over pandas", "| 1,000,000 | Recloom |", 0),
    *(
        (f"Embedding step, {name}, over FBGEMM", f"| {name} |", 2)
        for name in ("onehot", "multihot", "wide", "small", "single")
    ),
]
LEFT, UNIT, ROW = 290, 34, 26


def chart():
    lines, height = PAGE.read_text("utf-8").splitlines(), ROW * len(BARS) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {height}" width="700" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (title, start, place) in enumerate(BARS):
        row = next(x for x in lines if x.startswith(start) and re.search(r"\dx", x))
        ratio, top = float(re.findall(r"([\d.]+)x", row)[place]), 10 + ROW * number
        width = round(UNIT * ratio)
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{title}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width}" height="19" fill="#3b75af"/>',
            f'<text x="{LEFT + width + 6}" y="{top + 14}">{ratio:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 4V{height - 28}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{height - 12}" text-anchor="middle">The peer</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
