import pytest

import pairkit as pk


@pytest.fixture
def accelerated():
    with pk.accelerate():
        yield
