"""What reports, `explain` and `compare` say, on data in which the truth was planted."""

import html
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from recloom import job
from recloom.job.analysis import levels
from recloom.job.analysis.weaknesses import misordered
from recloom.job.problems.ranking import verdict
from recloom.job.report import charts
from recloom.job.report.findings import explanation_html
from recloom.job.results import number
from recloom.tasks.catalog import Label

TAGS = ["Comedy", "Drama", "Action", "War", "Crime", "Kids"]
WORDS = ["quiet", "river", "old", "story", "again", "little", "night", "home", "long", "way"]


def films(rows, seed, horror=0.07, years=(2000, 2012), word="storm"):
    """`promo` and the word "free" lift clicks. Horror, the year and the `word` do nothing."""
    rng = np.random.default_rng(seed)
    promo, free, is_horror = rng.random((3, rows)) < np.array([[0.3], [0.3], [horror]])
    users = rng.integers(400, size=rows)
    logit = -0.9 + 1.5 * promo + 1.5 * free + 2 * (users % 2) - 1
    usual, other, words = (
        rng.choice(TAGS, rows),
        rng.choice(TAGS, rows),
        rng.choice(WORDS, (rows, 3)),
    )
    return pd.DataFrame(
        {
            "click": (rng.logistic(size=rows) < logit).astype(int),
            "tags": [f"{a}|{'promo' if p else 'plain'}" for a, p in zip(usual, promo, strict=True)],
            "genres": [
                f"{a}|{'Horror' if h else 'Mild'}" for a, h in zip(other, is_horror, strict=True)
            ],
            "title": [
                f"{' '.join(x)} {'free' if f else word}" for x, f in zip(words, free, strict=True)
            ],
            "year": rng.uniform(*years, rows).round(2),
            "shop_id": [f"s{x}" for x in users],
            "customer": [f"{x % 5}@example.org" for x in users // 2],
        }
    )


def lead(page):
    """Give the sentence that follows the page's title."""
    return html.unescape(re.search(r'</h1>\n<p class="lead">(.*?)</p>', page.read_text())[1])


@pytest.fixture(scope="module")
def folder(recloom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("findings")
    films(12_000, 0).to_csv(folder / "train.csv", index=False)
    films(4000, 1).to_csv(folder / "test.csv", index=False)
    recloom("train", folder / "train.csv", "--label=click", "--model=lr", "--out", folder / "run")
    return folder


@pytest.fixture(scope="module")
def steady(folder):
    return job.explain(folder / "run", folder / "test.csv", repeats=2)


def explained(run, frame, tmp_path):
    frame.to_csv(tmp_path / "later.csv", index=False)
    return job.explain(run, tmp_path / "later.csv", repeats=1)


def test_tags_and_words_are_judged_one_by_one(steady):
    effects = steady["effects"]["click_score"]
    assert effects["tags"]["has promo"] > effects["tags"]["has plain"] + 0.2
    assert next(iter(effects["title"])) == "has free"
    assert effects["title"]["has free"] > effects["title"]["has storm"] + 0.2
    assert steady["drift"] == steady["miscalibrated"] == []
    assert {"genres", "year"} & {*steady["droppable"]}


def test_ids_are_named_unless_they_are_users(steady):
    by_shop = steady["effects"]["click_score"]["shop_id"]
    named = {name: x for name, x in by_shop.items() if name.startswith("s")}
    assert len(named) == 10
    usual = steady["mean_scores"]["click_score"]
    assert all((x > usual) == int(name[1:]) % 2 for name, x in named.items())
    assert "example.org" not in json.dumps(steady)
    assert "unnamed user 1" in steady["effects"]["click_score"]["customer"]


def test_a_tag_or_a_word_that_takes_over_is_drift(folder, tmp_path):
    found = explained(folder / "run", films(3000, 2, horror=1, word="river"), tmp_path)
    moved = {entry["column"]: entry["change"] for entry in found["drift"]}
    assert moved.keys() == {"genres", "title"}
    assert re.fullmatch(r"has (Horror: \d%.* 100%|Mild: 9\d%.* 0%) now", moved["genres"])
    assert "genres" not in found["droppable"]


def test_a_label_that_changes_while_no_column_does_is_found(recloom, tmp_path):
    def rows(count, seed, rate=0.5, spend=100, shares=(0.6, 0.398, 0.002)):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=count)
        labels = {
            "click": (rng.random(count) < rate) * 1,
            "spend": spend + 10 * x + rng.normal(size=count),
            "kind": rng.choice(["a", "b", "rare"], count, p=shares),
        }
        return pd.DataFrame({"x": x, **labels})

    rows(8000, 0).to_csv(tmp_path / "train.csv", index=False)
    given = "--label=click", "--label=spend", "--label=kind", "--set=labels.kind=multiclass"
    run = tmp_path / "run"
    recloom("train", tmp_path / "train.csv", *given, "--model=lr", "--out", run)
    for count, seed in [(4000, 1), (200, 2), (200, 3), (3, 4)]:
        assert explained(run, rows(count, seed), tmp_path)["miscalibrated"] == []
    later = rows(4000, 5, rate=0.2, spend=110, shares=(0.6, 0.3, 0.1))
    found = explained(run, later, tmp_path)
    means = {x["score"]: x["mean_label"] for x in found["miscalibrated"]}
    expected = later.assign(kind_score_b=later.kind == "b", kind_score_rare=later.kind == "rare")
    expected = expected.rename(columns={"click": "click_score", "spend": "spend_score"})
    assert means == pytest.approx(dict(expected.filter(like="score").mean()))
    assert found["drift"] == []
    assert "too high or too low" in "".join(explanation_html(found | {"source": ""}))


def test_a_skewed_amount_is_far_off_only_when_it_has_changed(recloom, tmp_path):
    def rows(count, seed, scale=1):
        rng = np.random.default_rng(seed)
        spend = scale * rng.lognormal(3, 1.3, count) * (rng.random(count) < 0.2)
        return pd.DataFrame({"x": rng.normal(size=count), "spend": spend})

    rows(20_000, 0).to_csv(tmp_path / "train.csv", index=False)
    run = tmp_path / "run"
    recloom("train", tmp_path / "train.csv", "--label=spend", "--model=lr", "--out", run)
    for seed in range(1, 21):
        assert explained(run, rows(40, seed), tmp_path)["miscalibrated"] == []
    for scale in (0.5, 2, 10):
        assert explained(run, rows(10_000, 21, scale), tmp_path)["miscalibrated"]


def test_values_beyond_the_training_range_are_told_as_they_are(folder, tmp_path):
    found = explained(folder / "run", films(3000, 3, years=(2012.5, 2016)), tmp_path)
    [entry] = found["drift"]
    assert (entry["column"], entry["change"]) == ("year", "above 2012: 0% in training, 100% now")
    assert "year" not in found["droppable"]
    names = list(found["effects"]["click_score"]["year"])
    assert (names[0][:6], names[-1][-4:]) == ("2012.5", "2016")


@pytest.mark.parametrize("options", [["--set=columns.tags.buckets=64"], ["--stream"]])
def test_hashed_and_joined_tags_have_their_names(options, recloom, tmp_path):
    frame = films(6000, 4)[["click", "tags", "year"]]
    table = frame.drop(columns="click").assign(film_id=frame.index)
    table.to_csv(tmp_path / "films.csv", index=False)
    log = frame[["click"]].assign(film_id=frame.index)
    log[:4000].to_csv(tmp_path / "log.csv", index=False)
    given = (
        "--label=click",
        "--model=lr",
        "--join",
        tmp_path / "films.csv",
        "--set=columns.tags=list",
    )
    recloom("train", tmp_path / "log.csv", *given, *options, "--out", tmp_path / "run")
    effects = explained(tmp_path / "run", log[4000:], tmp_path)["effects"]["click_score"]
    assert next(iter(effects["tags"])) == "has promo"
    assert len(effects["year"]) == 10


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (1 + np.arange(500) * 1e-9, levels.number_text),
        (1e7 + np.arange(500) * 1e-3, levels.number_text),
        (1.7e9 + np.arange(500) * 0.1, levels.time_text),
        (1.7e9 + np.arange(5) * 1e-5, levels.time_text),
    ],
)
def test_every_range_has_a_name_of_its_own(values, text):
    slices = levels.ranges(values, text).slices(values)
    assert len(slices) == min(len(values), 10)
    assert sum(map(len, slices.values())) == len(values)


def test_bars_share_an_axis_and_start_at_the_mean():
    small, large = charts.bars({"a": {"x": -50.1, "y": -49.9}, "b": {"x": -65, "y": -36}}, -50)
    widths = [[*map(float, re.findall(r"width: ([\d.]+)%", x))] for x in (small, large)]
    assert sum(widths[1]) / sum(widths[0]) == pytest.approx(29 / 0.2, rel=0.3)
    assert all("<b>-70</b><b>-30</b>" in figure for figure in (small, large))


def test_small_numbers_keep_their_digits():
    assert [number(x) for x in (0, 2.5e-5, -3e-7, 0.25, -2e5)] == [
        *("0.0000", "0.000025", "-3.0e-07", "0.2500", "-200,000")
    ]


def test_every_class_has_its_effects(recloom, tmp_path):
    frame = films(1500, 5)[["year"]]
    frame["kind"] = [f"k{int(x) % 9}" for x in frame.year]
    frame[:1000].to_csv(tmp_path / "train.csv", index=False)
    given = "--label=kind", "--model=lr", "--epochs=1", "--out", tmp_path / "run"
    recloom("train", tmp_path / "train.csv", *given)
    found = explained(tmp_path / "run", frame[1000:], tmp_path)
    page = "".join(explanation_html(found | {"source": ""}))
    assert all(f"How columns move kind_score_k{n}" in page for n in range(9))


@pytest.mark.parametrize(
    ("auc", "ne", "words"),
    [
        (0.53, 0.99, "is worse than the mean label by 'item' by 0.2800 in AUC (0.5300 against 0.8"),
        (0.811, 0.9, "is hardly better than the mean label by 'item', by 0.0010 in AUC"),
        (0.82, 0.9, "is ahead of the mean label by 'item' by 0.0100 in AUC (0.8200 against 0.81"),
        (0.85, 0.9, "beats the mean label by 'item' by 0.0400 in AUC (0.8500 against 0.8100)"),
        (0.85, 1.2, "is no better than a constant (1.2000 against 1.0000 in NE)"),
    ],
)
def test_the_verdict_fits_the_figures(auc, ne, words):
    single = {"columns": {"y": "item"}, "metrics": {"y/auc": 0.81}}
    facts = {"valid_rows": 1200, "constant": {"y/auc": 0.5, "y/ne": 1.0}, "one_column": single}
    given = [Label(kind="binary").task("y")], {"y/auc": auc, "y/ne": ne}, facts
    assert verdict.on_validation(*given).startswith(f"On 1,200 held-out rows, the model {words}")
    assert all(words in remark for remark in verdict.remarks_on(*given))
    assert len([*verdict.warnings_on(*given)]) == (ne > 1)


def test_the_page_warns_of_a_model_that_is_no_better_than_a_constant(recloom, folder, tmp_path):
    films(2000, 6).assign(click=lambda x: 1 - x.click).to_csv(tmp_path / "valid.csv", index=False)
    given = "--label=click", "--model=lr", "--valid", tmp_path / "valid.csv", "--epochs=1"
    said = recloom("train", folder / "train.csv", *given, "--out", tmp_path / "run")
    assert "no better than a constant" in said.err
    assert "no better than a constant" in lead(tmp_path / "run/report.html")
    assert 'class="warning"' in (tmp_path / "run/report.html").read_text()
    assert re.match(r"On [\d,]+ held-out rows, the model beats", lead(folder / "run/report.html"))


def test_misordered_pairs_are_those_of_a_plain_count():
    rng = np.random.default_rng(0)
    scores, grades, groups = (
        rng.integers(5, size=200),
        rng.integers(3, size=200),
        rng.integers(15, size=200),
    )
    are_rivals = (groups[:, None] == groups) & (grades[:, None] != grades)
    agreement = np.sign(scores[:, None] - scores) * np.sign(grades[:, None] - grades)
    shares, pairs = misordered(scores, grades, groups)
    np.testing.assert_array_equal(pairs, are_rivals.sum(1))
    np.testing.assert_allclose(shares * pairs, (are_rivals * (1 - agreement) / 2).sum(1))


def test_a_rank_label_is_weak_where_the_order_is_wrong(recloom, tmp_path):
    rng, queries = np.random.default_rng(0), np.arange(12_000) // 10
    market, strength = queries % 3, rng.normal(size=12_000)
    # The first market has far more positives, and only in the second does the order fail.
    logit = np.where(market == 1, 0, 3 * strength) + np.where(market == 0, 2, -2)
    frame = pd.DataFrame(
        {"query_id": queries, "market": np.array(["rich", "noisy", "plain"])[market]}
    )
    frame = frame.assign(strength=strength, y=(rng.logistic(size=12_000) < logit).astype(int))
    frame[:6000].to_csv(tmp_path / "train.csv", index=False)
    given = "--label=y", "--set=labels.y=rank", "--set=data.group=query_id", "--model=lr"
    recloom("train", tmp_path / "train.csv", *given, "--out", tmp_path / "run")
    weak = explained(tmp_path / "run", frame[6000:], tmp_path)["weak_slices"]["y"]
    assert [x["value"] for x in weak if x["column"] == "market"] == ["noisy"]


def varied(rows, seed, shops=1000, scale=1):
    """It has long tails, weights, a vector, and reviews in which one word decides."""
    rng = np.random.default_rng(seed)
    is_good, vectors = rng.random(rows) < 0.4, rng.normal(size=(rows, 4))
    letters = [chr(0x4E00 + n) for n in range(200)]
    reviews = ["".join(x) for x in rng.choice(letters, (rows, 8))]
    return pd.DataFrame(
        {
            "y": (rng.logistic(size=rows) < 4 * is_good - 2 + vectors[:, 0]).astype(int),
            "item_id": [f"i{x}" for x in rng.integers(3000, size=rows)],
            "shop_id": [f"s{x}" for x in rng.integers(shops, size=rows) // 4],
            "tags": [
                "|".join(f"t{x}" for x in own) for own in rng.integers(20_000, size=(rows, 4))
            ],
            "basket": [f"a:{a:.2f}|b:{b:.2f}" for a, b in scale * rng.random((rows, 2))],
            "review": [
                x + "好评" * good for x, good in zip(reviews, is_good.tolist(), strict=True)
            ],
            "look": [str(x.round(3).tolist()) for x in vectors * (scale == 1)],
        }
    )


@pytest.mark.parametrize("options", [["--epochs=2"], ["--stream"]])
def test_long_tails_are_no_drift_and_broken_columns_are(options, recloom, tmp_path):
    varied(6000, 0).to_csv(tmp_path / "train.csv", index=False)
    given = "--label=y", "--model=lr", "--set=columns.look=vector", "--out", tmp_path / "run"
    recloom("train", tmp_path / "train.csv", *given, *options)
    steady = explained(tmp_path / "run", varied(3000, 1), tmp_path)
    assert steady["drift"] == []
    assert next(iter(steady["effects"]["y_score"]["review"])) in ("has 好", "has 好评", "has 评")
    broken = explained(tmp_path / "run", varied(3000, 2, shops=200, scale=100), tmp_path)
    assert {entry["column"] for entry in broken["drift"]} >= {"basket", "look"}
    assert "--stream" in options or "shop_id" in json.dumps(broken["drift"])
    assert not {"basket", "look"} & {*broken["droppable"]}


def test_a_table_of_users_shows_only_what_many_share(recloom, tmp_path):
    rng, numbers = np.random.default_rng(0), np.arange(60)
    users = {
        "handle": [f"secret{n}" for n in numbers],
        "land": np.array(["north", "south"])[numbers % 2],
    }
    pd.DataFrame({"user_uuid": [f"secret-{n}" for n in numbers], **users}).to_csv(
        tmp_path / "users.csv", index=False
    )
    drawn = rng.integers(60, size=3000)
    log = pd.DataFrame(
        {
            "y": (rng.random(3000) < 0.2 + drawn % 2 / 2) * 1,
            "user_uuid": [f"secret-{n}" for n in drawn],
        }
    )
    log[:2000].to_csv(tmp_path / "log.csv", index=False)
    given = "--label=y", "--model=lr", "--join", tmp_path / "users.csv", "--out", tmp_path / "run"
    recloom("train", tmp_path / "log.csv", *given)
    found = explained(tmp_path / "run", log[2000:], tmp_path)
    assert found["effects"]["y_score"].keys() == {"user_uuid", "handle", "land"}
    assert list(found["effects"]["y_score"]["land"]) == ["south", "north"]
    assert "secret" not in json.dumps(found)


def test_knowing_only_the_rate_is_no_win(recloom, tmp_path):
    rng = np.random.default_rng(0)
    rates = np.repeat([0.5, 0.05], [5000, 15_000])
    noise = pd.DataFrame({"y": (rng.random(20_000) < rates) * 1, "x": rng.normal(size=20_000)})
    noise[:5000].to_csv(tmp_path / "first.csv", index=False)
    noise[5000:15_000].to_csv(tmp_path / "second.csv", index=False)
    recloom("train", tmp_path / "first.csv", "--label=y", "--stream", "--out", tmp_path / "run")
    assert "beats" not in lead(tmp_path / "run/report.html")
    recloom("train", tmp_path / "second.csv", "--resume", "--out", tmp_path / "run")
    found, later = explained(tmp_path / "run", noise[15_000:], tmp_path), noise.y[15_000:]
    assert found["loss"]["y"]["constant"] == pytest.approx(log_loss(later, [later.mean()] * 5000))
    assert "beats" not in found["verdict"]


def test_a_streams_report_has_its_log_loss_a_baseline_and_its_tables(recloom, folder, tmp_path):
    run = tmp_path / "run"
    said = recloom("train", folder / "train.csv", "--label=click", "--stream", "--out", run)
    best, scored = (
        json.loads((run / "best.json").read_text()),
        pd.read_parquet(run / "predictions.parquet"),
    )
    model, constant = best["curve"]["losses"]["click"]
    assert model == pytest.approx(log_loss(scored.click_target, scored.click_output), abs=1e-5)
    assert constant == pytest.approx(
        log_loss(scored.click_target, [scored.click_target.mean()] * 12_000), abs=2e-3
    )
    end, loss, _ = best["curve"]["points"]["click"][0]
    assert loss == pytest.approx(
        log_loss(scored.click_target[: int(end)], scored.click_output[: int(end)]), abs=1e-5
    )
    assert lead(run / "report.html") in said.out
    assert "the model beats a constant" in lead(run / "report.html")
    assert 300 < best["tables"]["shop_id"]["rows"] <= 401
    assert re.search(r"The tables take [\d.]+ [kM]B", (run / "report.html").read_text())


def test_a_comparison_names_everything_and_hides_no_loss(recloom, tmp_path):
    rng = np.random.default_rng(0)
    strong, weak = rng.normal(size=(2, 8000))
    labels = rng.logistic(size=(2, 8000)) < [4 * strong, weak]
    frame = pd.DataFrame({"strong": strong, "weak": weak, "click": labels[0], "buy": labels[1]})
    frame[:4000].to_csv(tmp_path / "train.csv", index=False)
    frame[4000:].to_csv(tmp_path / "march.csv", index=False)
    given = "train", tmp_path / "train.csv", "--label=click", "--label=buy", "--model=lr"
    a, b = tmp_path / "old/best", tmp_path / "new/best"
    recloom(*given, "--set=columns.strong=ignored", "--out", a)
    training = *given, "--set=columns.weak=ignored", "--out", b
    recloom(*training, "--epochs=1")
    said, page = recloom("compare", a, b, tmp_path / "march.csv"), b / "comparison.html"
    assert re.match(
        r"On 4,000 rows, B is better than A in loss.* but B is worse in buy/auc", lead(page)
    )
    assert lead(page) in said.out
    assert re.search(r"old/best.*new/best.*march\.csv.*on 20\d\d-\d\d-\d\d", page.read_text(), re.S)
    assert '<table class="wide">' in page.read_text()
    recloom(*training, "--epochs=1", "--resume")
    assert page.exists()
    recloom(*training, "--epochs=3", "--resume")
    assert not page.exists()


@pytest.fixture(scope="module")
def shop(recloom, tmp_path_factory):
    """Each user goes round a ring of items, and often comes back to the first."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    users = rng.integers(300, size=9000)
    steps = pd.Series(users).groupby(users).cumcount().to_numpy()
    items = np.where(rng.random(9000) < 0.2, 7 * users, 7 * users + steps) % 120
    times = 1_700_000_000 + 1000 * np.arange(9000)
    log = pd.DataFrame({"user_id": [f"secret{x}" for x in users], "item_id": items, "time": times})
    log[:8000].to_csv(folder / "train.csv", index=False)
    log[8000:].to_csv(folder / "later.csv", index=False)
    titles = pd.DataFrame({"item_id": range(120), "title": [f"<b>Thing {n}" for n in range(120)]})
    titles.to_csv(folder / "items.csv", index=False)
    given = "--user=user_id", "--item=item_id", "--time=time", "--join", folder / "items.csv"
    recloom("train", folder / "train.csv", *given, "--epochs=2", "--out", folder / "run")
    return folder


def test_the_report_shows_the_lists_that_the_saved_model_gives(recloom, shop, tmp_path):
    examples = json.loads((shop / "run/best.json").read_text())["examples"]
    recloom("recommend", shop / "run", "--reasons", "--out", tmp_path / "top.parquet")
    top, log = pd.read_parquet(tmp_path / "top.parquet"), pd.read_csv(shop / "train.csv")
    latest = {
        tuple(f"<b>Thing {x}" for x in own[::-1][:10]): user
        for user, own in log.groupby("user_id").item_id
    }
    assert len(examples["users"]) == 4
    for user in examples["users"]:
        own = top[top.user_id == latest[tuple(user["recent"])]]
        assert [x["item"] for x in user["top"]] == [f"<b>Thing {x}" for x in own.item_id]
        assert [x["signal"] for x in user["top"]] == own.signal.tolist()
    recloom("similar", shop / "run", "--top=5", "--out", tmp_path / "alike.parquet")
    alike = pd.read_parquet(tmp_path / "alike.parquet").iloc[:, :2].map("<b>Thing {}".format)
    for item in examples["items"]:
        assert item["neighbours"] == alike[alike.iloc[:, 0] == item["item"]].iloc[:, 1].tolist()
    page = (shop / "run/report.html").read_text()
    assert "&lt;b&gt;Thing" in page
    assert not re.search("secret|<b>Thing", page)


def test_the_breakdowns_add_up_to_the_whole(shop):
    best = json.loads((shop / "run/best.json").read_text())
    found, parts = best["findings"], best["breakdowns"]
    _, cases, model, rival = zip(*parts["lengths"], strict=True)
    assert sum(cases) == found["cases"]
    assert np.average(model, weights=cases) == pytest.approx(found["ndcg@10"])
    baseline = found["baselines"][found["gain"]["over"]]
    assert np.average(rival, weights=cases) == pytest.approx(baseline["ndcg@10"])
    assert parts["periods"]["unit"] == "day"
    assert np.mean(parts["periods"]["points"], 0)[1] == pytest.approx(found["recall@10"], abs=0.05)
    sentence, page = lead(shop / "run/report.html"), (shop / "run/report.html").read_text()
    assert f"{found['gain']['over']}, " in sentence
    assert f"{found['ndcg@10']:.4f}" in sentence
    for title in ("What each signal adds", "Repeats and new", "popular items", "Quality by day"):
        assert title in page


def test_a_members_curve_is_not_passed_off_as_the_models(recloom, shop, tmp_path):
    given = "--user=user_id", "--item=item_id", "--time=time", "--epochs=1"
    signals = '--set=retrieval.signals=["trending", "follows", "learnt"]'
    recloom("train", shop / "later.csv", *given, signals, "--out", tmp_path / "run")
    curves = (tmp_path / "run/report.html").read_text().split("<h2>Learning curves")[1]
    assert "of the learnt signal alone" in curves
    assert "Its own ndcg@10" in curves


def test_serial_dates_give_the_model_that_written_dates_do(recloom, shop, tmp_path):
    log, figures = pd.read_csv(shop / "train.csv"), []
    for times in (pd.to_datetime(log.time, unit="s"), log.time / 86_400 + 25_569):
        log.assign(time=times).to_csv(file := tmp_path / f"{len(figures)}.csv", index=False)
        given = "--user=user_id", "--item=item_id", "--time=time", "--out", file.with_suffix("")
        recloom("train", file, *given, '--set=retrieval.signals=["trending", "follows"]')
        figures.append(recloom("evaluate", given[-1], shop / "later.csv", "--json").out)
    assert figures[0] == figures[1]


def test_explaining_a_recommender(recloom, shop, tmp_path):
    run = shutil.copytree(shop / "run", tmp_path / "run")
    given = "--rows=150", "--repeats=2", "--json", "--report", tmp_path / "page.html"
    found = json.loads(recloom("explain", run, shop / "later.csv", *given).out)
    assert (found["rows"], found["drift"]) == (150, [])
    assert lead(tmp_path / "page.html").count(" 150 ") == 1
    later = pd.read_csv(shop / "later.csv")
    [entry] = explained(
        run, later.assign(item_id=later.item_id + 500 * (later.index % 2)), tmp_path
    )["drift"]
    assert entry["change"] == "unseen ids: 0% at the end of training, 50% now"
    assert entry["index"] > 1


def test_other_popular_items_are_drift_and_learnt_events_give_no_verdict(recloom, tmp_path):
    rng = np.random.default_rng(0)
    times = 1_700_000_000 + 900 * np.arange(5500)
    log = pd.DataFrame(
        {"u": rng.integers(200, size=5500), "i": rng.zipf(1.2, 5500) % 100, "t": times}
    )
    log[:4000].to_csv(tmp_path / "train.csv", index=False)
    given, run = ("--user=u", "--item=i", "--time=t", "--model=popular"), tmp_path / "run"
    recloom("train", tmp_path / "train.csv", *given, "--out", run)
    assert explained(run, log[4000:], tmp_path)["drift"] == []
    [entry] = explained(run, log[4000:].assign(i=99 - log.i), tmp_path)["drift"]
    assert "popular" in entry["change"]
    log[4000:4001].assign(u=999).to_csv(tmp_path / "one.csv", index=False)
    recloom("train", tmp_path / "one.csv", "--init-from", run, "--out", tmp_path / "next")
    assert lead(tmp_path / "next/report.html").startswith("There is no verdict")
    one = log[4000:][log.u[4000:] == log.u[4000]]
    assert " of 1 user, the model" in explained(run, one, tmp_path)["verdict"]
