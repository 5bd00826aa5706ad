"""Records that workers would repeat are prevented or reported, however the dataset is written."""

import contextlib
import functools
import os
import pickle
import queue
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from stoker import DataLoader, PerWorker
from stoker.safety import bytecode
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import Computed, Stream, share
from tests.support.events import eventually
from tests.support.leaks import running
from tests.support.messages import assert_mentions, stoker_warnings, warns_once
from tests.support.optional import optional
from tests.support.processes import die, linux_only, worker_pids
from tests.support.video import FRAMES, next_number, write_clip

av = optional("av")
cv2 = optional("cv2")

pytestmark = linux_only

COUNT = 64
EVERYTHING = list(range(COUNT))


class Cursor(Computed):
    def __init__(self, source=None):
        self.size = COUNT
        self.source = iter(EVERYTHING) if source is None else source

    def __getitem__(self, index):
        return next(self.source)


class ConvertsIndex(Cursor):
    def __getitem__(self, index):
        if torch.is_tensor(index):
            index = index.tolist()
        return next(self.source)


class CallsSuper(Cursor):
    def __getitem__(self, index):
        return super().__getitem__(index)


class WithoutGradients(Cursor):
    @torch.no_grad()
    def __getitem__(self, index):
        return next(self.source)


def wrapped(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return call


class Decorated(Cursor):
    @wrapped
    def __getitem__(self, index):
        return next(self.source)


class ChecksIndex(Cursor):
    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(
                f"index {index} is out of range",
            )
        return next(self.source)


class LogsIndex(Cursor):
    def __getitem__(self, index):
        if index % 1000 == 999:
            print("progress")
        return next(self.source)


class ReturnsIndex(Cursor):
    def __getitem__(self, index):
        return next(self.source), index


class Noisy(Cursor):
    def __getitem__(self, index):
        return next(self.source) + np.random.rand() / 10


class LoopsOverShards(Cursor):
    def __init__(self):
        super().__init__({"only": iter(EVERYTHING)})

    def __getitem__(self, index):
        for shard in self.source.values():
            return next(shard) + random.random() / 10


class RandomShard(Cursor):
    def __init__(self):
        super().__init__([iter(range(first, 1000, 4)) for first in range(4)])

    def __getitem__(self, index):
        return next(random.choice(self.source))


def load_with_one_worker(dataset, **options):
    with warns_once("source", "get_worker_info|split"):
        loader = DataLoader(dataset, None, num_workers=2, **options)
        samples = list(loader)
    assert loader.stats().workers == 1
    return samples


@pytest.mark.parametrize(
    "kind",
    [
        *(ConvertsIndex, CallsSuper, WithoutGradients, Decorated, ChecksIndex, LogsIndex),
        LoopsOverShards,
    ],
)
def test_a_disguised_cursor(kind):
    assert [int(sample) for sample in load_with_one_worker(kind())] == EVERYTHING


def test_a_cursor_that_also_returns_its_index():
    assert load_with_one_worker(ReturnsIndex()) == [[n, n] for n in EVERYTHING]


def test_cursors_chosen_at_random():
    assert len(set(load_with_one_worker(RandomShard()))) == COUNT


def seed_numpy(_):
    info = get_worker_info()
    np.random.seed((info.seed + info.id) % 2**32)


def seed_dataset(_):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


@pytest.mark.parametrize("seed", [seed_numpy, seed_dataset])
def test_seeding_by_worker_is_no_split(seed):
    samples = load_with_one_worker(Noisy(), worker_init_fn=seed)
    assert [int(sample) for sample in samples] == EVERYTHING


class Rewinds(Cursor):
    def __getitem__(self, index):
        line = self.source.readline()
        if not line:
            self.source.seek(0)
            line = self.source.readline()
        return int(line)


class Unpickles(Cursor):
    def __getitem__(self, index):
        return pickle.load(self.source)


@pytest.mark.parametrize("kind", [Rewinds, Unpickles])
def test_a_file_that_is_read_on(kind, tmp_path):
    encode = pickle.dumps if kind is Unpickles else lambda number: b"%d\n" % number
    (tmp_path / "records").write_bytes(b"".join(map(encode, EVERYTHING)))
    with (tmp_path / "records").open("rb" if kind is Unpickles else "r") as file:
        assert load_with_one_worker(kind(file)) == EVERYTHING


class Frames(Cursor):
    def __getitem__(self, index):
        return next_number(self.source)


class LabelledFrames(Cursor):
    def __getitem__(self, index):
        return next_number(self.source), EVERYTHING[index]


@pytest.mark.parametrize("kind", [Frames, LabelledFrames])
def test_a_capture_that_a_helper_reads_without_seeking(kind, tmp_path):
    dataset = kind(cv2.VideoCapture(write_clip(tmp_path / "clip.mp4")))
    samples = load_with_one_worker(dataset, sampler=range(FRAMES))
    dataset.source.release()
    assert samples == [n if kind is Frames else [n, n] for n in range(FRAMES)]


class PollsACount(Cursor):
    def __init__(self):
        super().__init__(np.full(COUNT, -1))
        self.filled = 0

    def fill(self, go):
        go.wait()
        for number in EVERYTHING:
            np.put(self.source, number, number)
            self.filled += 1

    def __getitem__(self, index):
        while self.filled <= index:
            time.sleep(0.001)
        return int(self.source[index])


class Feeder:
    def __init__(self):
        self.queue = queue.Queue()

    def take(self):
        while True:
            with contextlib.suppress(queue.Empty):
                return self.queue.get(timeout=0.1)


class PollsFeeders(Cursor):
    def __init__(self):
        super().__init__([Feeder()])

    def fill(self, go):
        go.wait()
        for number in EVERYTHING:
            self.source[0].queue.put(number)

    def __getitem__(self, index):
        for feeder in self.source:
            return feeder.take()


@pytest.mark.parametrize("kind", [PollsACount, PollsFeeders])
def test_a_dataset_that_polls_for_a_thread_is_read_in_the_training_process(kind):
    dataset, go = kind(), threading.Event()
    threading.Thread(target=dataset.fill, args=(go,), daemon=True).start()
    loader = DataLoader(dataset, 4, num_workers=2, timeout=3)
    with warns_once("thread"):
        iterator = iter(loader)
        go.set()
        assert values(iterator) == EVERYTHING
    assert loader.stats().workers == 0


class NoisyStream(IterableDataset):
    def __iter__(self):
        for number in EVERYTHING:
            yield torch.randn(3) + number, number


class ShuffledStream(IterableDataset):
    def __iter__(self):
        yield from random.sample(range(2000), 2000)


class DictStream(IterableDataset):
    def __iter__(self):
        for number in EVERYTHING:
            yield {"number": number}


def pop_numbers(samples):
    return [sample.pop("number") for sample in samples]


@pytest.mark.parametrize(
    ("kind", "collate"), [(NoisyStream, None), (ShuffledStream, None), (DictStream, pop_numbers)]
)
def test_an_unsplit_stream_is_reported(kind, collate):
    with warns_once("repeated", "split"):
        list(DataLoader(kind(), 16, num_workers=2, collate_fn=collate))


def test_equal_generators_do_not_hide_an_unsplit_stream():
    class Shuffled(IterableDataset):
        def __init__(self):
            self.rng = random.Random(0)

        def __iter__(self):
            yield from self.rng.sample(EVERYTHING, COUNT)

    with stoker_warnings() as texts:
        list(DataLoader(Shuffled(), 4, num_workers=2))
    assert_mentions("\n".join(texts), "repeated", "split")


def test_per_worker_copies_of_an_augmented_cursor_are_reported():
    with warns_once("source", "repeated"):
        list(DataLoader(PerWorker(Noisy), 4, num_workers=2))


def die_once(flag, index):
    if index == 21 and flag.claim():
        die()


def test_a_killed_worker_with_a_cursor_of_its_own_is_not_replayed(flag):
    class Lazy(Computed):
        source = None

        def __getitem__(self, index):
            if self.source is None:
                self.source = iter(share(EVERYTHING))
            die_once(flag, index)
            return next(self.source)

    got = []
    with pytest.raises(RuntimeError, match="SIGKILL"):
        for batch in DataLoader(Lazy(size=COUNT), 4, num_workers=2):
            got += batch.tolist()
    assert len(got) == len(set(got)) > 0


def test_a_rebound_generator_gives_the_same_draws_after_a_kill(flag):
    class Rebinds(Computed):
        def __init__(self):
            self.size = COUNT
            self.rng = np.random.default_rng(0)

        def __getitem__(self, index):
            die_once(flag, index)
            if index in (0, 4, 8, 12):
                self.rng = np.random.default_rng(self.rng.integers(1000) + index)
            return self.rng.random()

    with warns_once("SIGKILL"):
        disturbed = record_run(DataLoader(Rebinds(), 4, num_workers=2), [None])
    assert_same(disturbed, record_run(DataLoader(Rebinds(), 4, num_workers=2), [None]))


def test_a_worker_killed_after_its_stream_ended_does_not_fail_the_epoch(flag):
    class Uneven(Stream):
        def __iter__(self):
            if get_worker_info().id == 0:
                yield 0
            else:
                yield from range(1, 4)
                flag.wait()
                yield from range(4, 16)

    iterator = iter(DataLoader(Uneven(), num_workers=2))
    finished, _ = worker_pids(iterator)
    got = [next(iterator) for _ in range(3)]  # the third comes after the first worker's end
    os.kill(finished, signal.SIGKILL)
    assert eventually(lambda: not running(finished))
    flag.set()
    with stoker_warnings():
        assert values([*got, *iterator]) == list(range(16))


class CountsThroughRows(Cursor):
    def __init__(self):
        super().__init__(torch.arange(float(COUNT)))
        self.position = 0

    def __getitem__(self, index):
        row = self.source[self.position]
        self.position += 1
        return row + 0.1 * torch.rand(())


class LabelsByIndex(Cursor):
    def __getitem__(self, index):
        return next(self.source), EVERYTHING[index]


@pytest.mark.parametrize(
    ("kind", "patterns"),
    [
        (CountsThroughRows, ["nearly the same", "position"]),
        (LabelsByIndex, [r"sample\[0\]", "source"]),
    ],
)
def test_a_cursor_that_is_not_certain_keeps_its_workers_and_is_caught_by_its_samples(
    kind, patterns
):
    with warns_once("repeated", *patterns):
        loader = DataLoader(kind(), 4, num_workers=2)
        list(loader)
    assert loader.stats().workers == 2


def test_a_decoders_iterator_beside_labels_by_index_is_reported(tmp_path):
    class Decodes(Cursor):
        def __getitem__(self, index):
            return next(self.source).to_ndarray(format="rgb24"), EVERYTHING[index]

    with av.open(write_clip(tmp_path / "clip.mp4")) as container, warns_once("repeated", "source"):
        list(
            DataLoader(Decodes(container.decode(video=0)), 4, sampler=range(FRAMES), num_workers=2)
        )


def test_a_cursor_is_caught_when_no_code_can_be_read(monkeypatch):
    def fail(code):
        raise KeyError("a new instruction")

    monkeypatch.setattr(bytecode, "read", fail)
    with stoker_warnings() as texts:
        list(DataLoader(Cursor(), 4, num_workers=2))
    unchecked, repeats = texts
    assert_mentions(unchecked, "could not check", "a new instruction")
    assert_mentions(repeats, "repeated")


def test_without_the_audit_a_cursor_gets_torchs_batches_and_no_word():
    got = record_run(DataLoader(Cursor(), 4, num_workers=2, audit=False))
    assert_same(got, record_run(torch.utils.data.DataLoader(Cursor(), 4, num_workers=2)))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_warning_says_whether_every_epoch_restarts(persistent):
    dataset = Cursor(iter(range(2 * COUNT)))
    with stoker_warnings() as texts:
        loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent)
        restarts = values(loader) == values(loader)
    (text,) = texts
    assert restarts != persistent
    assert ("restarts at the first record" in text) == restarts
    assert_mentions(text, "Make Cursor an IterableDataset")


class Mosaic(Computed):
    def __init__(self):
        self.size = COUNT
        self.recent = []

    def __getitem__(self, index):
        self.recent.append(index)
        if len(self.recent) > 8:
            self.recent.pop(0)
        return self.mix(index)

    def mix(self, index):
        return index + 100 * random.choice(self.recent)


class Mixer:
    def __init__(self, dataset):
        self.dataset = dataset

    def __call__(self, index):
        return index + 100 * random.choice(list(self.dataset.recent))


class MixesInATransform(Mosaic):
    def __init__(self):
        super().__init__()
        self.transforms = [int, Mixer(self)]

    def mix(self, index):
        for transform in self.transforms:
            index = transform(index)
        return index


class OnlyKeepsTrack(Mosaic):
    def mix(self, index):
        return index


@pytest.mark.parametrize("kind", [Mosaic, MixesInATransform])
def test_samples_that_depend_on_earlier_ones_are_reported_and_the_advice_fixes_them(kind):
    with warns_once("recent", 'schedule="batch"'):
        list(DataLoader(kind(), 4, num_workers=2, schedule="sample"))
    runs = [record_run(DataLoader(kind(), 4, num_workers="auto", schedule="batch")) for _ in "ab"]
    assert_same(*runs)


def test_a_list_that_is_never_read_back_is_no_history():
    assert values(DataLoader(OnlyKeepsTrack(), 4, num_workers=2, schedule="sample")) == EVERYTHING
