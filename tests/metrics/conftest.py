import time

import pytest

from recloom.metrics import state
from recloom.metrics.kernels import launch


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Sends CPU tensors down the path that tensors on other devices take."""
    monkeypatch.setattr(launch, "is_native", lambda device: False)


@pytest.fixture(params=["compiled", "reference"])
def kernels(request):
    if request.param == "reference":
        request.getfixturevalue("as_on_a_gpu")
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(state, "SKETCHED_AT_ONCE", 64)


@pytest.fixture
def wait(monkeypatch):
    """A clock that moves only when this is called."""
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)
