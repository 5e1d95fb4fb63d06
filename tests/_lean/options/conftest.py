import pytest

from tests.support.lean import taking_plan


@pytest.fixture(autouse=True)
def _with_every_option():
    """These tests are of what is recognised. On their small arrays few options would pay."""
    with taking_plan(-1):
        yield
