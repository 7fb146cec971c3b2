import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"check", "note", "walk", "make_keys", "arrange", "sum_hot", "apply"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_with_wide_accesses_and_no_float_atomics(capability):
    result = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    assert {each["kernel"] for each in compiled} == KERNELS
    for each in compiled:
        assert all(atomic.endswith((".u64", ".s64")) for atomic in each["atomics"]), each
        assert not each["atomics"] or each["kernel"] in ("check", "note"), each
        if each["case"] == "standard" and each["kernel"] in ("walk", "sum_hot", "apply"):
            assert each["wide_loads"] >= 4, each
            assert each["wide_stores"], each
            assert each["spilled"] <= 32, each
