import pytest

from tests.support.lean import with_small_tiles


@pytest.fixture
def small_tiles():
    with with_small_tiles(5):
        yield
