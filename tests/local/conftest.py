import pytest

from tests.support import models
from tests.support.hub import Hub


@pytest.fixture(scope="session")
def hub():
    with Hub({models.SMOLLM: models.download()}) as running:
        yield running
