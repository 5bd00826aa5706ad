"""Under an endless sampler, a limit for an epoch holds for each pass over the dataset."""

import itertools

import pytest

from stoker import DataLoader
from tests.support.datasets import Computed, faulty, raiser
from tests.support.events import Flag
from tests.support.messages import stoker_warnings
from tests.support.processes import die


class Endless:
    def __iter__(self):
        return itertools.cycle([[0, 1, 2, 3], [4, 5, 6, 7]])


def take(count, dataset, **options):
    with stoker_warnings():
        loader = DataLoader(dataset, batch_sampler=Endless(), **options)
        return len(list(itertools.islice(loader, count)))


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors(workers):
    options = {"num_workers": workers, "on_error": "replace", "max_errors": 3}
    assert take(40, faulty(raiser(OSError), [5], 8), **options) == 40
    with pytest.raises(OSError, match="max_errors=3"):
        take(40, faulty(raiser(OSError), [0, 1, 4, 5], 8), **{**options, "on_error": "skip"})


def test_max_restarts(tmp_path):
    calls = itertools.count()
    deaths = [Flag(tmp_path / f"death {number}") for number in range(3)]

    def load(index):
        if next(calls) == 20 and any(death.claim() for death in deaths):
            die()
        return index

    assert take(24, Computed(load, 8), num_workers=1, max_restarts=1) == 24
    assert all(death.is_set() for death in deaths)
