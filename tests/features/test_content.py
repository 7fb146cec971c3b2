"""The roles text and vector, and pretrained encoders."""

import itertools
import re
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloom.errors import UserError
from recloom.features.words import normalised, words_and_pieces
from recloom.job import Scorer, fit, text_encoder

QUICK = {"training.epochs": 3, "model.rounds": 10}


def bags(*texts):
    found = words_and_pieces(pa.array(texts, pa.large_string()), 2**31 - 1)
    return [[own.tolist() for own in np.split(ids, ends[1:-1])] for ids, ends in found]


def plain_pieces(padded):
    for place, (first, second) in enumerate(itertools.pairwise(padded)):
        if len(first.encode()) > 2:
            yield from (first, first + second)
        elif second != " " and len(second.encode()) < 3:
            yield padded[place : place + 3]


@given(st.lists(st.text(max_size=12) | st.text("ab é東京,", max_size=12), min_size=1, max_size=4))
def test_equal_words_and_pieces_and_no_others_share_a_row(texts):
    padded = normalised(pa.array(texts, pa.large_string())).to_pylist()
    expected = [x.split() for x in padded], [list(plain_pieces(x)) for x in padded]
    for rows, tokens in zip(bags(*texts), expected, strict=True):
        assert [*map(len, rows)] == [*map(len, tokens)]
        pairs = {pair for x, y in zip(rows, tokens, strict=True) for pair in zip(x, y, strict=True)}
        assert len(pairs) == len({x for x, _ in pairs}) == len({y for _, y in pairs})


def test_case_accents_widths_and_punctuation_make_no_difference():
    for one, *others in bags("Café Olé!", "CAFE, ole", "\uff43afe\u0301 - OLÉ"):
        assert others == [one, one]
    assert set(bags("東京")[1][0]) & set(bags("夜の東京タワー")[1][0])
    assert zlib.crc32(str(bags("a stored model's rows")).encode()) == 4283680498


def roles(recloom, tmp_path, columns, *options):
    pd.DataFrame(columns | {"y": [0, 1] * 200}).to_parquet(tmp_path / "rows.parquet")
    return recloom("init", tmp_path / "rows.parquet", "--label=y", *options).out


def test_what_is_inferred_and_what_a_released_config_keeps(recloom, tmp_path):
    numbers = np.arange(400)
    columns = {
        "item": numbers % 100,
        "film": [f"Matrix {n % 100}, The (1999)" for n in numbers],
        "query": [["red shoes", "hat", "blue jeans"][n % 3] for n in numbers],
        "job": [["Never worked", "Local government"][n % 3 // 2] for n in numbers],
        "picture": [[n / 7, 0.5] for n in numbers],
        "ragged": [[0.5] * (n % 3 + 1) for n in numbers],
    }
    said = roles(recloom, tmp_path, columns)
    assert re.search('film = { role = "text".*whole = false', said)
    assert re.search('query = { role = "text".*whole = true', said)
    assert 'picture = { role = "vector", size = 2 }' in said
    assert 'job = "id"' in said
    assert 'ragged = "ignored"' in said
    (tmp_path / "old.toml").write_text("version = 1")
    said = roles(recloom, tmp_path, columns, "--config", tmp_path / "old.toml")
    assert 'film = "id"' in said
    assert 'picture = "ignored"' in said


def test_vectors_score_alike_however_they_are_written_and_faults_are_named(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(1500, 5)).round(3)
    frame = pd.DataFrame(
        {"v": list(vectors.astype(np.float32)), "y": vectors[:, 1] > vectors[:, 3]}
    )
    scorer, own = fit(frame, "y", tmp_path / "run", settings=QUICK), vectors[0].tolist()
    assert ((scorer.score(frame)["y"] > 0.5) == frame["y"]).mean() > 0.9
    forms = (
        own,
        str(own),
        str(vectors[0]),
        "|".join(map(str, own)),
        str(list(vectors[0])),
        tuple(own),
    )
    assert np.ptp(scorer.score([{"v": x} for x in forms])["y"]) < 1e-6
    assert np.ptp(scorer.score([{"v": x} for x in (None, [], "", "NA")])["y"]) == 0
    with pytest.raises(UserError, match=r"Row 1, column 'v'.*has 4 numbers, where 5 are"):
        scorer.score([{"v": own}, {"v": own[1:]}])
    for broken in (np.nan, np.inf, None, "x"):
        for row in ([*own[:2], broken, *own[3:]], str([*own[:2], broken, *own[3:]])):
            with pytest.raises(UserError, match="NaN, an infinity or no number at place 3"):
                scorer.score([{"v": row}])


@pytest.fixture(scope="module")
def encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        text_encoder.located(name, "")
    except UserError as error:
        pytest.skip(str(error))
    return name


@pytest.mark.slow
def test_an_encoder_runs_once_for_each_text_and_ships_without_torch(
    recloom, encoder, tmp_path, monkeypatch
):
    animals, tools = (
        ["dog", "cat", "horse", "cow", "sheep", "goat"],
        ["saw", "drill", "hammer", "wrench", "axe", "file"],
    )
    titles = [f"{x} {noun}" for noun in animals + tools for x in ("a small", "the old", "my new")]
    frame = pd.DataFrame({"title": titles * 20, "y": ([1] * 18 + [0] * 18) * 20})
    seen, encode = [], text_encoder.PretrainedEncoder._encode
    monkeypatch.setattr(
        text_encoder.PretrainedEncoder, "_encode", lambda own, x: seen.extend(x) or encode(own, x)
    )
    run = fit(frame, "y", tmp_path / "run", settings=QUICK | {"columns.title.encoder": encoder})
    assert sorted(x for x in seen if x in titles) == sorted(titles)
    assert text_encoder.located(encoder, "")[1] in (tmp_path / "run/config.toml").read_text()
    new = [{"title": "rabbit"}, {"title": "screwdriver"}, {"title": None}]
    expected = run.score(new)["y"]
    assert expected[0] > expected[1] + 0.1
    recloom("export", tmp_path / "run", "--out", tmp_path / "bundle", "--quantize=int8")
    monkeypatch.setattr(text_encoder, "loaded", None)
    np.testing.assert_allclose(Scorer(tmp_path / "bundle").score(new)["y"], expected, atol=0.01)
    script = (
        "import sys; from pathlib import Path; from recloom.artifact.stored import StoredModel; "
        "from recloom.serving.text_encoder import BundledEncoder; "
        "own = BundledEncoder(StoredModel(Path('bundle')), '', sys.argv[1]); "
        "assert own(['new text']).shape == (1, 384) and 'torch' not in sys.modules"
    )
    revision = text_encoder.located(encoder, "")[1]
    subprocess.run([sys.executable, "-c", script, revision], cwd=tmp_path, check=True, timeout=100)
