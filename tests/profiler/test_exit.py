import subprocess
import sys

import pytest

from recloom.profiler import summarize

PROGRAM = """
import threading, torch
from recloom.profiler import Profiler, Schedule, annotate

def work():
    profiler = Profiler({schedule}, folder="traces").start()
    for _ in range(3):
        with annotate("work"):
            torch.ones(8, 8) @ torch.ones(8, 8)
        profiler.step()

{call}
"""


@pytest.mark.parametrize(
    ("schedule", "call", "code"),
    [
        ("None", "work()", 0),
        ("None", "work(); raise SystemExit(3)", 3),
        ("Schedule(warmup=10, active=1)", "work()", 0),
        ("None", "threading.Thread(target=work).start()", 0),
    ],
)
@pytest.mark.slow
def test_a_profiler_that_is_never_stopped_writes_its_capture(tmp_path, schedule, call, code):
    program = PROGRAM.format(schedule=schedule, call=call)
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    calls = {span["name"]: span["calls"] for span in summarize(tmp_path / "traces")["top_spans"]}
    assert calls["work"] == 3
