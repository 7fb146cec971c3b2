"""`pytest --gpu-kernels`: the operator's tests and those here, on the Triton kernels.

They run on a GPU if there is one, and otherwise in Triton's interpreter. That is slow, so it gets a
quarter of the random examples, unless `--hypothesis-profile=seeded` is given.
"""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from recloom.embedding import kernels

HAS_GPU = torch.cuda.is_available()
_HERE = Path(__file__).parent
_CONFORMANCE = _HERE.parent / "embedding"


def pytest_addoption(parser):
    parser.addoption("--gpu-kernels", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_kernels: is about the CPU kernels alone")
    config.addinivalue_line("markers", "host_memory: needs its tensors on the CPU")
    config.addinivalue_line("markers", "own_device: moves its tensors to the GPU itself")
    if config.option.gpu_kernels and not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        from triton.runtime.interpreter import interpreter_builder as builder

        # These checks take a third of its time, and report nothing outside its debug mode.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
        if not config.option.hypothesis_profile:
            settings.register_profile("interpreted", settings.default, max_examples=10)
            settings.load_profile("interpreted")
        # The interpreter computes with NumPy, in masked lanes too.
        config.addinivalue_line("filterwarnings", "ignore:.*encountered in:RuntimeWarning")


def pytest_report_header(config):
    if not config.option.gpu_kernels:
        return None
    import triton

    where = torch.cuda.get_device_name() if HAS_GPU else "the interpreter"
    return f"GPU kernels: Triton {triton.__version__} on {where}"


def pytest_ignore_collect(collection_path, config):
    if not collection_path.name.startswith("test_"):
        return None
    wanted = collection_path.parent in (_HERE, _CONFORMANCE)
    return (not wanted if config.option.gpu_kernels else collection_path.parent == _HERE) or None


def pytest_collection_modifyitems(config, items):
    if config.option.gpu_kernels:
        left_out = {"cpu_kernels", "host_memory"} if HAS_GPU else {"cpu_kernels"}
        items[:] = [i for i in items if left_out.isdisjoint(m.name for m in i.iter_markers())]


@pytest.fixture(autouse=True)
def _gpu_kernels(request, monkeypatch):
    if not request.config.option.gpu_kernels:
        yield
        return
    from recloom.embedding.kernels.gpu import backend, launching
    from recloom.embedding.operator.base import Operator

    if request.path.parent == _CONFORMANCE:
        # These tests expect an error from the call itself. The ones here cover its delay.
        def run_and_wait(op, *arguments, run=Operator._run):
            result = run(op, *arguments)
            op.synchronize()
            return result

        monkeypatch.setattr(Operator, "_run", torch.compiler.disable(run_and_wait))
        if not HAS_GPU:  # its time goes by programs; the tests here keep the real tiles
            monkeypatch.setattr(launching, "TILE", 1 << 15)
    if not HAS_GPU:
        monkeypatch.setattr(kernels, "_tuned", lambda device: backend)
        yield
    elif request.node.get_closest_marker("own_device"):
        yield
    else:
        with torch.device("cuda"):
            yield
