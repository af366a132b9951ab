import gc

import pytest
from operations import OPERATIONS


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """Tracing sets off many collections, and each would walk all of torch's and pytest's objects."""
    gc.freeze()
    yield
    gc.unfreeze()
