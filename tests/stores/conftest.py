import pytest

from sureloop.stores import open_store


@pytest.fixture
def db(store):
    return open_store(store)
