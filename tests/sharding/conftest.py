import pytest

from tests.sharding.pool import Pool


@pytest.fixture(scope="package")
def on_ranks(tmp_path_factory):
    """`on_ranks(count, function, *arguments)` gives the function's result on each rank."""
    pool = Pool(tmp_path_factory.mktemp("meetings"))
    yield pool.run
    pool.close()
