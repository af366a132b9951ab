import pytest
from ranks import Ranks


def _started(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    yield from _started(tmp_path_factory)


@pytest.fixture
def disposable_ranks(tmp_path_factory):
    """For a test that breaks the group, or needs processes with no past."""
    yield from _started(tmp_path_factory)
