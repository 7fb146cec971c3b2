import json
import re

import numpy as np
import pytest

from recloom.errors import UserError
from recloom.workload import Workload
from tests.workload.traffic import fields, joined, operator, record, single


@pytest.fixture
def load(tmp_path):
    def run(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "w.json").write_text(text, encoding)
        return Workload.load(tmp_path / "w.json")

    return run


def lengths_of(workload):
    return np.array([offsets.diff() for _, offsets, _ in workload.batches(50)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_scalars(load, encoding):
    params = fields()["indices_params"] | {"index_dtype": "None", "offset_dtype": "None"}
    workload = load(fields(E=1000.0, Es=None, indices_params=params), encoding)
    assert workload.embedding_specs == ((1000, 8), (1000, 8))
    assert (workload.batch_params.Bs, workload.batch_sizes) == ((64, 64), None)
    assert [own.index_dtype for own in workload.indices_params_list] == ["torch.int64"] * 2
    assert (lengths_of(workload) == 3).all()


@pytest.mark.parametrize("shape", ["normal", "uniform"])
def test_deviations_stand_in_for_missing_lists(load, shape):
    batch = {"B": 100, "sigma_B": 20, "vbe_distribution": shape, "vbe_num_ranks": 2}
    pooling = {"L": 20, "sigma_L": 5, "length_distribution": shape}
    workload = load(fields(T=40, D=64, mixed_dim=True, batch_params=batch, pooling_params=pooling))
    sizes, lengths = np.array(workload.batch_sizes), lengths_of(workload)
    assert (sizes.mean(), sizes.std()) == pytest.approx((100, 20), 0.03)
    assert (lengths.mean(), lengths.std()) == pytest.approx((20, 5), 0.03)
    assert set(workload.Ds) == set(range(36, 97, 4))


def test_lists_at_the_top_level_move_to_their_places(load, tmp_path):
    workload = load(fields(Es=[1999, 1], Ds=[4, 12], Bs=[100, 28], Ls=[0.54, 5.5]))
    assert (workload.batch_sizes, workload.pooling_params.Ls) == ((100, 28), (0.54, 5.5))
    assert workload.embedding_specs == ((1999, 4), (1, 12))
    assert lengths_of(workload)[:, :100].mean() == pytest.approx(0.54, 0.001)
    workload.save(tmp_path / "new.json")
    assert not json.loads((tmp_path / "new.json").read_text()).keys() & {"Bs", "Ls"}
    assert Workload.load(tmp_path / "new.json") == workload


PARAMS = fields()["indices_params"]


def reuse(**changes):
    return {"features": [{}, {"reuse": {"repeats": [[1, 5]]} | changes}]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"T": 0}, "T cannot be 0"),
        ({"T": 10**9}, "T cannot be 1000000000"),
        ({"T": True}, "T cannot be true"),
        ({"E": "1000"}, 'E cannot be "1000"'),
        ({"D": 8.5}, "D cannot be 8.5"),
        ({"Es": [1000]}, "Es has 1 entries, but T is 2"),
        ({"Es": [1000, -1]}, "Es[1] cannot be -1"),
        ({"Es": 5}, "Es cannot be 5: it must be a list"),
        ({"Es": [1000, 999], "feature_table_map": [0, 0]}, "Es[1] is 999, but Es[0], of the same"),
        ({"Ds": [8, 4], "embedding_specs": [[1000, 8]] * 2}, "Ds[1] is 4, but embedding_specs[1]"),
        ({"embedding_specs": [[1000, 8]]}, "embedding_specs has 1 tables, but T is 2"),
        ({"feature_table_map": [0, 2]}, "feature_table_map[1] is 2"),
        ({"feature_table_map": [0, 0], "embedding_specs": [[1000, 8]] * 2}, "embedding_specs[1]"),
        ({"max_indices": 5}, "max_indices is 5"),
        ({"batch_params": {"B": 0}}, "batch_params.B is 0"),
        ({"batch_params": {"Bz": 1}}, "'batch_params.Bz' is not a field"),
        ({"batch_params": {}}, "batch_params.B is missing"),
        ({"batch_params": None}, "batch_params cannot be null: it must be an object"),
        ({"batch_params": {"B": 1, "Bs": [1, 1]}, "Bs": [1, 2]}, "Bs and batch_params.Bs differ"),
        ({"pooling_params": {"L": 1, "Ls": [1, float("nan")]}}, "pooling_params.Ls[1] cannot be"),
        ({"indices_params": PARAMS | {"heavy_hitters": [0.7, 0.6]}}, "heavy_hitters add up to 1.3"),
        ({"indices_params": PARAMS | {"zipf_q": 0}}, "indices_params.zipf_q cannot be 0"),
        ({"E": 1, "indices_params_list": [PARAMS] * 2}, "indices_params_list[0].heavy_hitters"),
        ({"E": 2**32, "indices_params": PARAMS | {"index_dtype": "torch.int32"}}, "cannot reach"),
        (
            {"indices_params_list": [PARAMS, PARAMS | {"index_dtype": "torch.int32"}]},
            "indices_params_list[1].index_dtype",
        ),
        ({"recloom": {"version": 2, "new": 1}}, "workload format 2. Upgrade"),
        ({"recloom": {"tables": [{"name": "a"}] * 2}}, "two tables of one name"),
        ({"recloom": {"features": [{"lengths": [[0, 1]]}] * 2}}, "lengths has only empty bags"),
        ({"recloom": reuse(windows=[[4, 2000]])}, "features[1].reuse counts 2,000 distinct rows"),
        ({"recloom": reuse(windows=[[4, 9], [4, 9]])}, "reuse.windows must have rising"),
        ({"recloom": reuse(repeats=[[0.5, 9]])}, "reuse.repeats has rows with less than one"),
    ],
)
def test_an_inconsistent_file_is_refused_by_field(load, changes, message):
    with pytest.raises(UserError, match=r"w\.json.*" + re.escape(message)):
        load(fields(**changes))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("T: 3", "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        ('{"T": 1, "T": 2}', "'T' is given twice"),
        ("[1]", "not a workload"),
        ('{"traceEvents": []}', "not a workload"),
    ],
    ids=lambda text: text[:20],
)
def test_other_files(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_what_has_no_effect_is_pointed_out(load):
    with pytest.warns(UserWarning, match="'Ess' is ignored. Did you mean 'Es'"):
        load(fields(Ess=[1, 2]))
    with pytest.warns(UserWarning, match="E is 1000, which is not a mean of Es"):
        assert load(fields(Es=[5, 6])).Es == (5, 6)


@pytest.mark.parametrize(
    ("part", "name", "value", "source"),
    [
        (None, "E", 1000, "Es"),
        (None, "mixed_dim", True, "Ds"),
        ("batch_params", "sigma_B", 100, "Bs"),
        ("pooling_params", "L", 8, "Ls"),
        ("indices_params", "zipf_s", 3, "indices_params_list"),
    ],
)
def test_an_edit_to_a_recording_that_has_no_effect_warns(load, part, name, value, source):
    content = record(operator(3, 5000), [joined([single([1]), ([9], range(9))])]).model_dump()
    (content[part] if part else content)[name] = value
    with pytest.warns(UserWarning, match=f"{source} decides"):
        load(content)


def test_too_large_is_refused_before_allocating(load):
    with pytest.raises(UserError, match=r"The tables would need 64,000\.0 GB"):
        load(fields(E=10**12)).operator()
    with pytest.raises(UserError, match="A batch's ids would need"):
        load(fields(batch_params={"B": 10**12})).batches(1)
    [(ids, _, _)] = load(fields(E=4 * 10**9)).batches(1)
    assert 2**31 < ids.max() < 4 * 10**9
