import pytest
from operations import OPERATIONS


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]
