import pytest


@pytest.fixture(autouse=True)
def _small_heap(small_heap):
    pass
