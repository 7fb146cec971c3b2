"""The text of libsvm, libffm and Vowpal Wabbit: a label, and then features with their values.

The label is the column c0. Each namespace or field is a column of weighted ids.
"""

import re

from recloom.data.formats.base import Candidate, Declared
from recloom.data.formats.keyed import Keyed, Row

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_LIBSVM = re.compile(rf"\s*({_NUMBER})((?:\s+(?:qid:\S+|\d+:(?:\d+:)?{_NUMBER}))*)\s*(#.*)?")
_VW = re.compile(rf"\s*(?:({_NUMBER})\s+(?:({_NUMBER})\s+)?)?'?([^\s|]*)\s*(\|.*)")
_LABEL, _REST, _LINES = "c0", "features", 20


def _first_lines(file: Candidate) -> list[str]:
    given = file.settings.delimiter != "auto" or file.settings.header is True or file.settings.names
    lines = [] if given else file.head[: 1 << 18].decode(errors="replace").splitlines()[:_LINES]
    return [line for line in lines[: max(len(lines) - 1, 1)] if line.strip()]


class _Sparse(Keyed):
    def __init__(self, file: Candidate) -> None:
        super().__init__(file)
        plain: dict[str, Declared] = {
            _LABEL: "number",
            "importance": "number",
            "qid": "id",
            "tag": "id",
        }
        self.declared = {n: plain.get(name, "weighted list") for n, name in enumerate(self.names)}


class Libsvm(_Sparse):
    title = "libsvm and libffm"

    @staticmethod
    def recognises(file: Candidate) -> bool:
        lines = _first_lines(file)
        # With tabs, 12:30 is more likely a time in the second column.
        is_clear = any(re.search(r"\S \d+:", line) for line in lines)
        return is_clear and all(map(_LIBSVM.fullmatch, lines))

    def _parse(self, line: bytes) -> Row:
        if (parts := _LIBSVM.fullmatch(line.decode())) is None:
            raise ValueError("this is not a label and then index:value pairs. Mend that line.")
        row = {_LABEL: parts[1]}
        for entry in parts[2].split():
            first, _, rest = entry.partition(":")
            if first == "qid":
                row[first] = rest
            else:
                name, entry = (f"field{first}", rest) if ":" in rest else (_REST, entry)
                row[name] = f"{row[name]} {entry}" if name in row else entry
        return row


class VowpalWabbit(_Sparse):
    title = "Vowpal Wabbit"

    @staticmethod
    def recognises(file: Candidate) -> bool:
        """In a table with bars, a space before one has another after it in every place."""
        lines = _first_lines(file)
        is_clear = any(re.match(r"[^|,;\t]*(\s|'\S*)\|\w* \S|\|\w+ \S", line) for line in lines)
        is_table = all(x.count("|") == x.count(" | ") > 1 or x.rstrip()[-1] == "|" for x in lines)
        return is_clear and not is_table and all(map(_VW.fullmatch, lines))

    def _parse(self, line: bytes) -> Row:
        if (parts := _VW.fullmatch(line.decode())) is None:
            raise ValueError("this is not a label and then |namespaces. Mend that line.")
        row = {
            k: x for k, x in zip((_LABEL, "importance", "tag"), parts.groups(), strict=False) if x
        }
        for space in parts[4].split("|")[1:]:
            name, _, features = space.replace("\t", " ").partition(" ")
            if ":" in name or name in (_LABEL, "importance", "tag", "qid"):
                raise ValueError(
                    f"the namespace {name!r} has a weight or a reserved name. Change it."
                )
            row[name or _REST] = " ".join([*row.get(name or _REST, "").split(), *features.split()])
        return row
