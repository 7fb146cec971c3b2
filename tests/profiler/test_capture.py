import asyncio
import gc
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recloom.profiler import Profiler, Schedule, annotate, annotations, summarize
from tests.profiler.traces import edges, load, spans


@pytest.fixture(autouse=True)
def _nothing_is_left_open():
    yield
    assert not annotations._open
    assert not annotations.is_capturing()


def by_name(profiler):
    [path] = profiler.traces
    return {event["name"]: event for event in spans(path)}


def elsewhere(function):
    with ThreadPoolExecutor(1, "helper") as pool:
        return pool.submit(function).result()


def test_annotations_and_operators_share_one_clock(tmp_path):
    @annotate("decorated", size=2)
    def multiply(x):
        return x @ x

    with Profiler() as profiler:
        before = time.time_ns()
        with annotate("outer"):
            for _ in range(200):
                multiply(torch.eye(2))
        after = time.time_ns()
    for name in ("trace.json", "trace.json.gz"):
        profiler.export(path := tmp_path / name)
        outer, *calls = spans(path)
        products = [event for event in spans(path, "cpu_op") if event["name"] == "aten::matmul"]
        base = load(path)["baseTimeNanoseconds"]
        assert before < base + edges(outer)[0] < base + edges(outer)[1] < after
        for call, product in zip(calls, products, strict=True):
            assert (call["name"], call["args"]) == ("decorated", {"size": 2})
            assert call["tid"] == product["tid"]
            assert edges(call)[0] <= edges(product)[0] < edges(product)[1] <= edges(call)[1]


@pytest.mark.parametrize("operators", [True, False])
def test_spans_at_the_edges_of_a_capture(operators):
    with annotate("over"):
        pass
    early, throughout = annotate("early").begin(), elsewhere(annotate("throughout").begin)
    with Profiler(operators=operators) as profiler:
        early.end()
        with annotate("parent"):
            child = annotate("child").begin()
        last = annotate("last").begin()
    for span in (throughout, child, last):
        span.end()
    found, [window] = by_name(profiler), spans(profiler.traces[0], "Trace")
    assert {
        name: (event["args"].get("began_before_capture"), event["args"].get("finished"))
        for name, event in found.items()
    } == {
        "early": (True, None),
        "throughout": (True, False),
        "parent": (None, None),
        "child": (None, False),
        "last": (None, False),
    }
    assert edges(found["throughout"]) == pytest.approx(edges(window), abs=1000)
    assert edges(found["early"])[0] == edges(window)[0]
    assert edges(found["last"])[1] == edges(found["child"])[1] == edges(found["throughout"])[1]
    assert all(event["dur"] > 0 for event in found.values())
    assert found["child"]["args"]["thread"] == found["parent"]["tid"] != found["child"]["tid"]
    assert {span["name"] for span in summarize(profiler.traces)["unfinished"]} == {
        "throughout",
        "child",
        "last",
    }


def test_of_two_like_spans_from_before_the_capture_one_may_end():
    outer, inner = annotate("same").begin(), annotate("same").begin()
    with Profiler(operators=False) as profiler:
        inner.end()
    outer.end()
    assert [event["args"].get("finished") for event in spans(profiler.traces[0])] == [None, False]


def test_threads_and_exceptions():
    with pytest.raises(KeyError), Profiler(operators=False) as profiler:  # noqa: PT012
        elsewhere(annotate("theirs")(threading.get_native_id))
        elsewhere(annotate("handed over").begin().end)
        with annotate("failing"):
            raise KeyError
    found = by_name(profiler)
    assert found["theirs"]["tid"] != threading.get_native_id() == found["handed over"]["tid"]
    assert found["handed over"]["args"].keys() == {"ended_on_thread"}
    assert found["failing"]["args"] == {"exception": "KeyError"}
    assert "helper_0" in str(load(profiler.traces[0]))


def test_names_and_arguments_survive():
    class Hostile:
        def __str__(self):
            raise RuntimeError

    names = [
        '"quoted"',
        "back\\slash",
        "tab\tand\nline",
        "héllo 世界 🎉",
        "\udc80",
        "",
        '"rank": 7',
    ]
    args = {
        "name": names,
        "n": np.int64(3),
        "x": math.nan,
        "o": Hostile(),
        "d": {1: (torch.float32,)},
    }
    with Profiler() as profiler, torch.profiler.record_function("theirs"):
        for name in names:
            with annotate(name, **args):
                pass
    found = by_name(profiler)
    assert list(found) == ["theirs", *names]
    assert found[""]["args"] == {
        "name": names,
        "n": 3,
        "x": "nan",
        "o": "<Hostile>",
        "d": {"1": ["torch.float32"]},
    }


def test_one_object_may_be_open_many_times():
    shared, barrier = annotate("shared"), threading.Barrier(3)

    def recurse(depth):
        with shared:
            return recurse(depth - 1) if depth else barrier.wait(30)

    with Profiler(operators=False) as profiler, ThreadPoolExecutor(3) as pool:
        list(pool.map(recurse, [2, 2, 2]))
    found = spans(profiler.traces[0])
    assert [event["args"] for event in found] == [{}] * 9
    assert len({event["tid"] for event in found}) == 3


def test_generators_and_coroutines_are_timed_to_their_end():
    @annotate("generator")
    def numbers():
        yield 1
        time.sleep(0.01)

    @annotate("coroutine")
    async def nap(seconds):
        await asyncio.sleep(seconds)
        return seconds

    async def both():
        return await asyncio.gather(nap(0.011), nap(0.03))

    with Profiler(operators=False) as profiler:
        assert (list(numbers()), asyncio.run(both())) == ([1], [0.011, 0.03])
    assert [event["dur"] > 10_000 for event in spans(profiler.traces[0])] == [True] * 3


@given(st.lists(st.integers(0, 5), max_size=40))
def test_spans_that_end_in_any_order_are_all_kept(moves):
    still_open, count = {}, 0
    with Profiler(Schedule(active=99), operators=False) as profiler:
        for move in moves:
            if move == 0:
                profiler.step()
            elif move in still_open:
                still_open.pop(move).end()
            else:
                still_open[move], count = annotate(f"span {count}").begin(), count + 1
    for span in still_open.values():
        span.end()
    found = by_name(profiler)
    steps = [event for name, event in found.items() if name.startswith("ProfilerStep#")]
    assert (len(found) - len(steps), len(steps)) == (count, moves.count(0) + 1)
    assert {event["tid"] for event in steps} == {threading.get_native_id()}


def test_no_span_is_lost_while_captures_start_and_stop_around_busy_threads():
    done = threading.Event()

    def work():
        number = 0
        while not done.is_set():
            with annotate("work", number=(number := number + 1)):
                time.sleep(0)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        with Profiler(Schedule(active=1, repeat=30), operators=False) as profiler:
            for _ in range(30):
                time.sleep(0.002)
                profiler.step()
    finally:
        done.set()
        worker.join()
    for path in profiler.traces:
        numbers = [event["args"]["number"] for event in spans(path) if event["name"] == "work"]
        assert np.diff(numbers).tolist() == [1] * (len(numbers) - 1)


def steps_in(path):
    names = [event["name"] for event in spans(path)]
    return [int(name[13:]) for name in names if name.startswith("ProfilerStep#")]


def test_every_cycle_is_kept_and_a_long_span_is_in_each(tmp_path):
    schedule = Schedule(skip=1, wait=1, warmup=1, active=2, repeat=3)
    with Profiler(schedule, folder=tmp_path / "traces") as profiler, annotate("epoch"):
        for _ in range(16):
            torch.ones(1)
            profiler.step()
    assert [path.name for path in profiler.traces] == [f"rank0-step{n}.json.gz" for n in (3, 7, 11)]
    assert [*map(steps_in, profiler.traces)] == [[3, 4], [7, 8], [11, 12]]
    profiler.export(path := tmp_path / "all.json")
    epochs = [event["args"] for event in spans(path) if event["name"] == "epoch"]
    assert epochs == [{"began_before_capture": True, "finished": False}] * 3
    assert sum(event["name"] == "aten::ones" for event in spans(path, "cpu_op")) == 6


@given(st.lists(st.integers(0, 3), min_size=5, max_size=5))
@pytest.mark.filterwarnings("ignore:Profiler won't")
def test_schedules_mean_what_pytorchs_do(numbers):
    skip, wait, warmup, active, repeat = numbers
    ours = Schedule(skip=skip, wait=wait, warmup=warmup, active=active + 1, repeat=repeat)
    theirs = torch.profiler.schedule(
        skip_first=skip, wait=wait, warmup=warmup, active=active + 1, repeat=repeat
    )
    names = {"off": "NONE", "warmup": "WARMUP", "first": "RECORD", "active": "RECORD"}
    for step in range(40):
        assert theirs(step).name.startswith(names[ours.stage(step)])


def test_a_request_from_another_thread_and_no_file_is_replaced(tmp_path):
    for _ in range(2):
        with Profiler(Schedule(active=0), folder=tmp_path, operators=False) as profiler:
            for step in range(9):
                if step == 3:
                    elsewhere(lambda: profiler.request(2))
                profiler.step()
        assert [*map(steps_in, profiler.traces)] == [[4, 5]]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_job_that_ends_before_its_cycle_still_has_its_annotations():
    with Profiler(Schedule(skip=1, warmup=5, active=5)) as profiler:
        for _ in range(3):
            profiler.step()
    assert steps_in(profiler.traces[0]) == [0, 1, 2, 3]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(("schedule", "files"), [(None, 1), (Schedule(active=2, repeat=0), 2)])
def test_what_follows_the_last_step_is_no_step(schedule, files):
    with Profiler(schedule, operators=False, max_events=4) as profiler:
        for _ in range(4):
            annotate("work").begin().end()
            profiler.step()
    assert (len(profiler.traces), summarize(profiler.traces)["steps"]) == (files, 4)


def test_a_job_that_ends_just_as_its_cycle_begins():
    with Profiler(Schedule(skip=3, active=5)) as profiler:
        for _ in range(3):
            profiler.step()
    summary = summarize(profiler.traces)
    assert (len(profiler.traces), summary["steps"]) == (1, 3)
    assert "compiling" in summary["caveats"][0]


def test_an_unwritable_trace_does_not_hide_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KeyError, match="could not be written"), Profiler(folder=tmp_path / "file"):
        raise KeyError
    assert not torch.autograd._profiler_enabled()


def test_limits_are_counted():
    with Profiler(max_events=10) as profiler:
        for _ in range(25):
            with annotate("span"):
                torch.empty(1)
    [path] = profiler.traces
    assert (len(spans(path)), len(spans(path, "cpu_op"))) == (10, 10)
    assert summarize(path)["dropped_events"] == 30

    with Profiler(max_operator_seconds=1e-9) as profiler:
        for _ in range(25):
            with annotate("span"):
                torch.empty(1)
    [path] = profiler.traces
    assert (len(spans(path)), len(spans(path, "cpu_op"))) == (25, 1)
    assert summarize(path)["seconds_without_operators"] > 0


def test_beside_pytorchs_profiler_only_annotations_are_captured():
    with (
        torch.profiler.profile() as theirs,
        pytest.warns(UserWarning, match="in use"),
        Profiler() as ours,
        annotate("span"),
    ):
        torch.ones(1)
    assert list(by_name(ours)) == ["span"]
    assert any(event.name == "aten::ones" for event in theirs.events())


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_may_annotate():
    def double(x):
        with annotate("inside"):
            return x * 2

    compiled = torch.compile(double, backend="eager")
    compiled(torch.ones(1))
    with Profiler(operators=False) as profiler:
        assert [compiled(torch.ones(1)).item() for _ in range(3)] == [2] * 3
    assert [event["name"] for event in spans(profiler.traces[0])] == ["inside"] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_records_nothing():
    with Profiler(operators=False):
        if not (child := os.fork()):
            os._exit(annotations.is_capturing())
        assert os.waitpid(child, 0)[1] == 0


def test_temporary_files_go_with_the_profiler():
    with Profiler(operators=False) as profiler:
        pass
    [path] = profiler.traces
    del profiler
    gc.collect()
    assert not path.parent.exists()


def test_mistakes(tmp_path):
    with pytest.raises(TypeError, match="takes a name"):
        annotate(print)(1)
    with pytest.raises(RuntimeError, match="not open"):
        annotate("span").end()
    with pytest.raises(ValueError, match="wait must be"):
        Schedule(wait=-1, active=1)
    with pytest.raises(RuntimeError, match="not running"):
        Profiler().step()
    with Profiler() as profiler:
        with pytest.raises(RuntimeError, match="the thread that started it"):
            elsewhere(profiler.stop)
        with pytest.raises(RuntimeError, match="Another Profiler"):
            Profiler().start()
        with pytest.raises(RuntimeError, match="No capture has finished"):
            profiler.export(tmp_path / "early.json")
