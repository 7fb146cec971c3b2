import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recloom.data.settings import DataSettings
from recloom.data.source import Source
from recloom.errors import UserError

CLEAN = "y,user,tags\n1,007,a|b\n0,x,\n"
ROWS = {"y": ["1", "0"], "user": ["007", "x"], "tags": ["a|b", ""]}


def read(path, content=None, expected=("y",), **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = Source(path, DataSettings(**settings), expected)
    chunks = list(source.chunks(source.columns))
    return {name: [id for c in chunks for id in c.ids(name).to_pylist()] for name in source.columns}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("007", '"007"'),
        "\n\n" + CLEAN,
        "\ufeff" + CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_the_content_decides_how_a_file_is_read(tmp_path, content):
    assert read(tmp_path / "data.txt", content) == ROWS


def test_parquet(tmp_path):
    pq.write_table(pa.table(ROWS | {"y": [1, 0]}), tmp_path / "data")
    assert read(tmp_path / "data") == ROWS


@pytest.mark.parametrize("name", ["a[1].csv", "*.csv", "it's.csv", "day=1/é ?.csv", "plain.gz"])
def test_a_path_is_only_a_path(tmp_path, name):
    (tmp_path / "a1.csv").write_text("y,user,tags\n9,9,9\n")
    (tmp_path / "day=1").mkdir()
    assert read(tmp_path / name, CLEAN) == ROWS


def test_column_names_and_quoted_cells_are_only_text(tmp_path):
    content = 'y,"a""); DROP --",A.b,a.B,\n1,"x,\ny",#2,3,4\n'
    assert read(tmp_path / "a.csv", content) == {
        "y": ["1"], 'a"); DROP --': ["x,\ny"], "A.b": ["#2"], "a.B": ["3"], "c4": ["4"],
    }  # fmt: skip


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("0\t\tab12\n1\t3\t77\n", ["c0", "c1", "c2"]),
        ("no,red\nyes,blue\n", ["c0", "c1"]),
        ("click,2024\n1,5\n0,6\n", ["click", "2024"]),
        ("kind,colour\na,red\n", ["kind", "colour"]),
        ("1\ta,b,c\n0\td,e,f\n", ["c0", "c1"]),
    ],
)
def test_headers_are_recognised(tmp_path, content, columns):
    assert list(read(tmp_path / "a", content, expected=())) == columns


def test_stray_quotes_in_a_tsv_swallow_no_rows(tmp_path):
    queries = ['"new york', "b", 'tv 55"', '"a" hotels', '"said ""hi"""']
    content = '"y"\tq\n' + "".join(f"1\t{query}\n" for query in queries)
    assert read(tmp_path / "a", content)["q"] == [*queries[:4], 'said "hi"']


def test_a_tsv_that_needs_its_quotes_gets_them(tmp_path):
    assert read(tmp_path / "a", 'y\tq\n1\t"a\nb"\n0\t"c\td"\n1\te\n')["q"] == ["a\nb", "c\td", "e"]


def test_the_settings_overrule_detection(tmp_path):
    assert read(tmp_path / "a", "y:b\n", delimiter=":", header=False) == {"c0": ["y"], "c1": ["b"]}


MANY = CLEAN + "".join(f"1,u{number},t\n" for number in range(150_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        ("y,user\n", "no rows"),
        (CLEAN + "1,2\n", "line 4: expected 3 cells.* found 2"),
        (CLEAN + "1,2,3,4\n", "line 4: expected 3 cells.* found more"),
        (MANY + "1,2\n1,2,3\n", "line 150004: expected 3 cells"),
        (CLEAN + '1,2,"open\n0,3,4\n', "line 4: a quoted cell does not end"),
        ("Export of May\n" + CLEAN, "begins with 'Export of May'"),
        ("Export,,\n" + CLEAN, "begins with 'Export'"),
        ("y,a,a\n1,2,3\n", "several columns named 'a'"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.replace("x", "é").encode("cp1252"), "line 3: this is not UTF-8"),
        ((MANY + "1,é,t\n").encode("cp1252"), "line 150004: this is not UTF-8"),
        ('{"y": 1, "user": 2}\n', "looks like JSON"),
        (b"PK\x03\x04\0\0", "is not text"),
        (b"PAR1 and no more", "damaged Parquet"),
        (gzip.compress(MANY.encode())[:-9], "damaged or incomplete gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_unreadable_files_say_why(tmp_path, content, message):
    with pytest.raises(UserError, match=f"a.csv.*{message}"):
        read(tmp_path / "a.csv", content)
