"""One JSON value with all the rows: an array of records, or one of pandas' layouts."""

import re
from typing import Any

from recloom.data.formats.base import Candidate, EmptyFile
from recloom.data.formats.json_lines import parsed
from recloom.data.formats.objects import table_of
from recloom.data.formats.whole import Whole
from recloom.errors import UserError

# These begin an array, pandas' columns by their index, its "split" and its "table".
_STARTS = (
    rb'\s*(\[\s*(\{|\]\s*$)|\{\s*("(?:[^"\\]|\\.)*"\s*:\s*\{\s*"\d+"\s*:'
    rb'|"columns"\s*:\s*\[|"schema"\s*:\s*\{\s*"fields"))'
)


class JsonDocument(Whole):
    title = "JSON"
    omits_columns = True

    def __init__(self, file: Candidate) -> None:
        super().__init__(file)
        text = bytearray()
        for piece in file.text.pieces():
            self._require_room(len(text) + len(piece), "JSON Lines")
            text += piece
        try:
            rows = _records(parsed(bytes(text).split(b"\n", file.settings.skip_lines)[-1]))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            line = getattr(error.__cause__, "lineno", None)
            raise UserError(
                f"{file.path}{f', line {line}' * bool(line)}: this is not a JSON array of objects "
                f"({error}). From pandas, write it with orient='records', lines=True."
            ) from None
        if not any(rows):
            raise EmptyFile(f"{file.path} is empty. Give a file with rows of data.")
        table = table_of(rows, expected=file.expected)
        self.names, self._columns = table.column_names, [x.chunk(0) for x in table.columns]

    @staticmethod
    def recognises(file: Candidate) -> bool:
        """A first line of JSON Lines may begin alike, but another object follows it."""
        text = file.first_text
        is_array = text.lstrip().startswith(b"[")
        return bool(re.match(_STARTS, text)) and (
            is_array or not re.search(rb"\}\s*[\r\n]\{", text)
        )


def _records(document: Any) -> list[dict[str, Any]]:
    if (
        isinstance(document, dict)
        and "data" in document
        and document.keys() & {"columns", "schema"}
    ):
        names, document = document.get("columns"), document["data"]
        document = [dict(zip(names, row, strict=True)) for row in document] if names else document
    elif isinstance(document, dict):
        index = dict.fromkeys(key for column in document.values() for key in column.keys())  # noqa: SIM118
        document = [{name: column.get(key) for name, column in document.items()} for key in index]
    if not all(isinstance(row, dict) for row in document):
        raise ValueError("it has another kind of value")
    return list(document)
