import pytest

from stoker.cache import files, keys


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so that they are known by their stamps."""
    monkeypatch.setattr(files, "MIN_AGE", -1)
    monkeypatch.setattr(keys, "MIN_FILE_AGE", -1)
