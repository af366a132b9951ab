import pytest
from gpytorch import settings


@pytest.fixture(autouse=True)
def _default_settings():
    """Importing BoTorch changes these for the whole process."""
    with (
        settings.fast_computations(True, True, True),
        settings.max_cholesky_size(800),
        settings.max_eager_kernel_size(512),
        settings.cholesky_max_tries(3),
    ):
        yield
