import pytest


@pytest.fixture(params=["auto", "reference"])
def kernels(request):
    return request.param
