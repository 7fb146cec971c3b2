import gzip
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloom.errors import UserError
from recloom.profiler import summarize
from recloom.profiler.reading import stream
from tests.profiler.traces import span, write

CPU_STEP = [
    span("ProfilerStep#0", 0, 100),
    span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 10),
    span("aten::stack", 2, 8, "cpu_op"),
    span("recloom.forward", 10, 40),
    span("aten::embedding_bag", 10, 25, "cpu_op"),
    span("aten::mm", 25, 39, "cpu_op"),
    span("recloom.backward", 40, 70),
    span("EmbeddingBagBackward0", 45, 50, "cpu_op", tid=2),
    span("gloo:all_reduce", 20, 30, tid=3),  # hidden
    span("gloo:all_reduce", 62, 74, tid=3),  # 8 of it exposed
    span("load batch", 0, 100, tid=4),  # ahead, on another thread
    span("Optimizer.step#Adam.step", 70, 90),
    span("aten::add_", 71, 80, "cpu_op"),
    span("recloom.embedding_update", 84, 90),
    span("aten::mm", 150, 190, "cpu_op"),  # in no step
]
CPU_PARTS = {
    "data_wait": 10,
    "embeddings": 26,
    "dense": 32,
    "optimizer": 14,
    "communication": 8,
    "other": 10,
}


def test_each_moment_of_a_step_goes_to_one_part(tmp_path):
    summary = summarize(write(tmp_path / "t", random.Random(0).sample(CPU_STEP, len(CPU_STEP))))
    assert (summary["steps"], summary["step_ms"], summary["parts_ms"]) == (1, 100, CPU_PARTS)
    assert summary["bottleneck"].startswith("The largest part of a step is dense compute, at 32%")
    top = {each["name"]: (each["calls"], each["self_ms"]) for each in summary["top_spans"]}
    assert list(top)[:2] == ["load batch", "aten::mm"]
    assert (top["aten::mm"], top["Optimizer.step#Adam.step"]) == ((2, 54), (1, 5))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(
            (name, "dense")
            for name in ("symmetric_loss", "activation_checkpoint", "get_batch_norm")
        ),
        *((name, "dense") for name in ("widget_data", "small_gather", "RotaryEmbedding")),
        ("## recmetrics_update ##", "other"),
        ("## PooledEmbeddingsAwaitable wait() ##", "communication"),
        ("All2All_Pooled_Req", "communication"),
        ("getNextBatch", "data_wait"),
        ("Memcpy HtoD (Pinned -> Device)", "data_wait"),
    ],
)
def test_names_are_read_by_the_word(tmp_path, name, part):
    events = [span(name, 0, 10), span("aten::mm", 1, 9, "cpu_op")]
    assert summarize(write(tmp_path / "t", events))["parts_ms"][part] >= 8


def test_a_span_on_a_side_thread_still_counts_for_its_own(tmp_path):
    events = [span("ProfilerStep#0", 0, 10), span("data_wait", 4, 15, tid=99, thread=1)]
    assert summarize(write(tmp_path / "t", events))["parts_ms"]["data_wait"] == 6


def test_on_a_gpu_the_kernels_decide(tmp_path):
    events = [
        span("ProfilerStep#7", 0, 100),
        span("ProfilerStep#7", 5, 95, "gpu_user_annotation", tid=7),
        span("data_load", 0, 20),
        span("Optimizer.step#SGD.step", 20, 22),
        span("cudaLaunchKernel", 20, 21, "cuda_runtime", correlation=5),
        span("split_embedding_forward", 10, 30, "kernel", tid=7),
        span("gemm", 30, 50, "kernel", tid=7, correlation=4),
        span("elementwise", 50, 55, "kernel", tid=7, correlation=5),
        span("ncclKernel_AllReduce", 40, 90, "kernel", tid=8),
        span("ProfilerStep#8", 100, 101, finished=False),
    ]
    summary = summarize(write(tmp_path / "t", events))
    assert list(summary["parts_ms"].values()) == [10, 20, 20, 5, 35, 10]
    assert summary["unfinished"] == [{"name": "ProfilerStep#8", "rank": 0, "count": 1}]


def test_the_slowest_rank_is_the_one_that_others_wait_for(tmp_path):
    for rank, busy in [(0, 30), (1, 80), (2, 40)]:
        for cycle in (0, 1):
            events = [
                span("ProfilerStep#1", 0, 100 - rank % 2),
                span("aten::mm", 0, busy, "cpu_op"),
            ]
            events.append(span("c10d::allreduce_", busy, 99, "cpu_op"))
            write(tmp_path / f"{rank}-{cycle}.json", events, distributedInfo={"rank": rank})
    summary = summarize([tmp_path, tmp_path / "0-0.json"])
    assert (summary["slowest_rank"], summary["steps"], summary["parts_ms"]["dense"]) == (1, 2, 50)
    assert [rank["step_ms"] for rank in summary["ranks"]] == [100, 99, 100]


def test_without_steps_the_whole_capture_is_divided(tmp_path):
    events = [
        span("aten::mm", 2, 5, "cpu_op"),
        span("PyTorch Profiler (0)", 0, 10, "Trace", tid="x"),
    ]
    summary = summarize(write(tmp_path / "t", events))
    assert (summary["steps"], summary["step_ms"], summary["parts_ms"]["dense"]) == (0, 10, 3)
    assert summarize(write(tmp_path / "t", [span("gemm", 1, 3, "kernel")]))["step_ms"] == 2
    assert summarize(write(tmp_path / "t", events[1:]))["parts_ms"]["other"] == 10


def old_style(events):
    names = {"cpu_op": "Operator", "user_annotation": "Operator"}
    return [
        e | {"ts": e["ts"] + 1621401187223358, "tid": str(e["tid"]), "cat": names[e["cat"]]}
        for e in events
    ]


SPELLINGS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "indented, CRLF, BOM": lambda text: (
        json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "UTF-16": lambda text: text.encode("utf-16"),
    "bare array": lambda text: json.dumps(CPU_STEP).encode(),
    "trailing comma": lambda text: text.replace("}]", "},\n]").encode(),
    "raw bytes in a name": lambda text: text.encode().replace(b"stack", b"st\xff\tck"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(tmp_path, spelling):
    path = write(tmp_path / "t", [{"ph": "M", "name": "x"}, *CPU_STEP], last=1.5)
    path.write_bytes(SPELLINGS[spelling](path.read_text()))
    assert summarize(path)["parts_ms"] == CPU_PARTS


def test_the_format_of_2021(tmp_path):
    summary = summarize(write(tmp_path / "t", old_style(CPU_STEP[:6])))
    assert list(summary["parts_ms"].values()) == [10, 15, 15, 0, 0, 60]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(
    st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=4),
    values,
    st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_streaming_agrees_with_json_wherever_chunks_and_files_end(
    tmp_path, monkeypatch, events, extra, chunk, indent
):
    monkeypatch.setattr(stream, "_CHUNK", chunk)
    text = json.dumps({"first": extra, "traceEvents": events, "last": -1.25e-7}, indent=indent)
    (path := tmp_path / "t").write_text(text)
    read = stream.TraceStream(path)
    assert (list(read), read.header) == (events, {"first": extra, "last": -1.25e-7})
    for length in range(1, len(text), 1 + len(text) // 40):
        path.write_text(text[:length])
        with pytest.raises(UserError, match="cut short"):
            list(stream.TraceStream(path))


WHOLE = json.dumps({"traceEvents": CPU_STEP}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "it is empty"),
        (b"a,b\n1,2\n", "not a JSON object"),
        (bytes(range(256)), "not a JSON object"),
        (b'{"name": "package"}', "no list of traceEvents"),
        (b"[1, 2]", "not JSON objects"),
        (b'[{"ph": "X", "cat": "v8", "ts": 0, "dur": 1}]', "no operators, kernels or annotations"),
        (b'[{"ph": "X", "cat": "cpu_op", "ts": "0", "dur": 1}]', "event 1 lacks a usable ts"),
        (b'[{"ph": "X", "cat": "cpu_op", "ts": 0, "dur": NaN}]', "event 1 lacks a usable ts"),
        (WHOLE + WHOLE, "more text follows"),
        (WHOLE.replace(b'", "', b'" "', 1).replace(b"[", b"[\n"), "not valid JSON at line 2"),
        (b"[" * 100_000, "not valid JSON"),
        (gzip.compress(WHOLE)[:-20], "cut short"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "damaged gzip"),
        (WHOLE[:-1] + b', "recloom": {"format": 2}}', "Upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, recloom, content, message):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.json.*{message}"):
        summarize(tmp_path / "bad.json")
    assert "bad.json" in recloom("trace", tmp_path / "bad.json", code=2).err


def test_the_command(tmp_path, recloom):
    events = [*CPU_STEP, span("[red]\x1b[2J", 200, 999, finished=False)]
    files = [
        write(tmp_path / str(n), events, distributedInfo={"rank": n}, recloom={"dropped_events": 2})
        for n in (0, 1)
    ]
    assert json.loads(recloom("trace", *files, "--json").out) == summarize(files)
    out = recloom("trace", *files).out
    for text in (
        "1 step, 100.00 ms a step, averaged over 2 ranks",
        "26.0%",
        "slowest rank",
        "[red]",
        "4 events were dropped",
    ):
        assert text in out
    assert "\x1b" not in out


@pytest.mark.parametrize("chunk", [7, 1 << 16])
@pytest.mark.parametrize(
    "name", [r"lib\models\util.py(3): go", 'x = Lib("a")', "C:\\new\\dir\\", 'f("a", "b") \\u', '"']
)
def test_names_that_kineto_did_not_escape(tmp_path, monkeypatch, name, chunk):
    monkeypatch.setattr(stream, "_CHUNK", chunk)
    event = '{"ph": "X", "name": "@", "ts": 5, "args": {"Call stack": "@"}}'
    text = f'{{"traceName": "C:\\Users\\t", "traceEvents": [{event},\n{event}], "last": 1}}'
    (path := tmp_path / "trace.json").write_text(text.replace("@", name))
    trace = stream.TraceStream(path)
    assert list(trace) == [{"ph": "X", "name": name, "ts": 5, "args": {"Call stack": name}}] * 2
    assert trace.header == {"traceName": "C:\\Users\\t", "last": 1}


def test_no_advice_depends_on_a_processor_that_the_trace_does_not_name(tmp_path):
    events = [span("ProfilerStep#0", 0, 100), span("aten::mm", 0, 99, "cpu_op")]
    advice = summarize(write(tmp_path / "trace.json", events))["bottleneck"]
    assert advice.endswith("dense compute, at 99%: try a smaller model or a larger batch.")
