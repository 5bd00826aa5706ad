"""loader.stats(), the progress bar, and logging."""

import json
import logging
import threading
import time

import pytest
import torch

import stoker
from stoker.engine.metrics import Metrics
from stoker.fetch.timing import Stopwatch, Timing
from stoker.fetch.worker_status import private_status
from tests.support.datasets import Computed

PLACES = [{}, {"threads": 2}, {"num_workers": 2}, {"num_workers": 2, "schedule": "sample"}]


class OneIsSlow:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        time.sleep(0.3 if index == 13 else 0.001)
        return index


def slow_collate(samples):
    time.sleep(0.01)
    return samples


@pytest.mark.parametrize("options", PLACES, ids=str)
def test_it_tells_where_the_time_went(options):
    loader = stoker.DataLoader(
        OneIsSlow(), 4, True, collate_fn=slow_collate, batch_transform=slow_collate, **options
    )
    began = time.monotonic()
    for _ in loader:
        time.sleep(0.02)
    elapsed, stats = time.monotonic() - began, loader.stats()
    assert (stats.batches, stats.samples) == (6, 22)
    assert stats.slowest[0].index == 13 and stats.slowest[0].seconds >= 0.3
    least = {"load": 0.15, "collate": 0.06, "batch_transform": 0.06, "step": 0.12}
    assert all(stats.stages[stage] >= seconds for stage, seconds in least.items())
    assert 0.36 <= stats.seconds <= elapsed
    assert stats.rate == pytest.approx(22 / stats.seconds)
    assert stats.wait_fraction == pytest.approx(1 - stats.stages["step"] / stats.seconds)


def test_time_between_epochs_is_not_the_loops():
    loader = stoker.DataLoader(range(4), 2)
    list(loader)
    time.sleep(0.3)
    began, before = time.monotonic(), loader.stats().seconds
    list(loader)
    assert loader.stats().seconds - before <= time.monotonic() - began


def test_it_prints_and_converts():
    with stoker.DataLoader(range(9), 2, num_workers=2, persistent_workers=True) as loader:
        assert "0 batches" in str(loader.stats())
        list(loader)
        stats = loader.stats()
    assert len(stats.worker_memory) == 2 and min(stats.worker_memory) > 0
    assert "5 batches, 9 samples" in str(stats) and "multiprocessing's default" in str(stats)
    flat = json.loads(json.dumps(stats.to_dict()))
    assert flat["samples"] == 9 and flat["step_seconds"] == stats.stages["step"]


def test_a_streams_samples_are_counted():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(7))

    loader = stoker.DataLoader(Stream(), 3, num_workers=1)
    list(loader)
    assert (loader.stats().batches, loader.stats().samples) == (3, 7)


def test_the_slowest_are_bounded_and_listed_once():
    meter = Metrics()
    for seconds in range(1000):
        meter.worked((0, 0), 1, 1, Timing(slowest=((seconds, seconds % 30),)), int)
    assert meter.slowest == [(seconds % 30, seconds) for seconds in range(999, 989, -1)]


@pytest.mark.parametrize(("seconds", "least", "most"), [(1e-6, 0.002, 0.02), (1e-3, 1, 1)])
def test_quick_samples_are_seldom_timed(seconds, least, most):
    stopwatch, timed = Stopwatch(private_status(), watched=False), 0
    for _ in range(5000):
        if stopwatch.times is not None:
            stopwatch.times += [(seconds, 0)] * 100
            timed += 1
        stopwatch.lap(100 * seconds)
    assert least <= timed / 5000 <= most


def test_the_progress_bar(capsys):
    threads = threading.active_count()
    loader = stoker.DataLoader(range(9), 2, progress=True)
    assert len([*loader, *loader]) == 10
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("Epoch 1", "5/5", "samples/s", "waiting"))
    assert threading.active_count() == threads


def test_only_rank_zero_shows_it(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    list(stoker.DataLoader(range(9), 2, progress=True))
    assert capsys.readouterr().err == ""


def test_messages_are_logged_too(caplog):
    with caplog.at_level(logging.INFO, "stoker"), pytest.warns(stoker.StokerWarning):
        list(stoker.DataLoader([0, 1], 2, sampler=[0, 7], on_error="skip"))
    assert "num_workers is 0" in caplog.text and "Sample 7 was skipped" in caplog.text


def test_asking_at_every_step_seldom_weighs_the_workers(monkeypatch):
    weighed = []

    def weigh_slowly(pid):
        weighed.append(time.sleep(0.2))
        return 1

    monkeypatch.setattr("stoker.system.memory.private_bytes", weigh_slowly)
    loader = stoker.DataLoader(range(20), num_workers=1)
    assert [loader.stats().worker_memory for _ in loader] == [[1]] * 20
    assert len(weighed) == 1


def test_the_times_of_a_batch_that_failed_are_not_put_down_to_the_next():
    def load(index):
        time.sleep(0.002 * (index == 2))
        return 1 // (index != 3)

    loader = stoker.DataLoader(Computed(load, 5), 4)
    iterator = iter(loader)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert next(iterator).tolist() == [1]
    assert [sample.index for sample in loader.stats().slowest] == [4]
