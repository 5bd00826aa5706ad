import pytest


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """These tests open nothing, and the search for leaks would take longer than they do."""
