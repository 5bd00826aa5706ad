"""An exception keeps its type and traceback, and gains the index of its sample."""

import errno
import json
import subprocess
import threading
import traceback

import pytest
import torch
from torch.utils.data import Subset

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import BAD, IMAGE, SIZE, Computed, Stream, faulty, raiser, worker_id
from tests.support.messages import assert_mentions, last_line_of

any_workers = pytest.mark.parametrize("workers", [0, 2])


def failure_of(dataset, error_type, **options):
    with pytest.raises(error_type) as caught:
        list(DataLoader(dataset, **{"batch_size": 8, "num_workers": 2} | options))
    assert type(caught.value) is error_type
    return caught.value


def decode():
    raise ValueError("bad header")


@pytest.mark.usefixtures("route")
def test_a_workers_error_names_its_type_worker_sample_and_line():
    error = failure_of(faulty(decode), ValueError)
    assert_mentions(error, "ValueError", "bad header", BAD, last_line_of(decode))
    assert_mentions(error, r"worker (process )?1\b")


def test_without_workers_the_very_exception_propagates_with_a_note():
    original = ValueError("bad header")

    def fail():
        raise original

    error = failure_of(faulty(fail), ValueError, num_workers=0)
    assert error is original
    assert error.args == ("bad header",)
    assert_mentions("\n".join(error.__notes__), BAD)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"


class TwoPartError(Exception):
    def __init__(self, path, *, reason):
        super().__init__(f"{path}: {reason}")


class LockedError(Exception):
    def __init__(self, message):
        super().__init__(message, threading.Lock())
        self.lock = threading.Lock()


class TerseError(Exception):
    def __str__(self):
        return "broken"


ERRORS = {
    KeyError: lambda: KeyError("broken"),
    FileNotFoundError: lambda: FileNotFoundError(errno.ENOENT, "broken", "a.jpg"),
    MemoryError: lambda: MemoryError("broken"),
    UnicodeDecodeError: lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "broken"),
    json.JSONDecodeError: lambda: json.JSONDecodeError("broken", "{", 0),
    subprocess.CalledProcessError: lambda: subprocess.CalledProcessError(1, "broken"),
    TwoPartError: lambda: TwoPartError("a.jpg", reason="broken"),
    LockedError: lambda: LockedError("broken"),
    TerseError: TerseError,
}


@any_workers
@pytest.mark.parametrize("error_type", ERRORS)
def test_the_type_is_kept_however_the_exception_is_built(error_type, workers):
    def fail():
        raise ERRORS[error_type]()

    assert_mentions(failure_of(faulty(fail), error_type, num_workers=workers), "broken", BAD)


def test_an_exception_whose_class_exists_only_in_the_worker():
    def fail():
        class ChecksumError(OSError):
            pass

        ChecksumError.lock = threading.Lock()
        raise ChecksumError("broken")

    with pytest.raises(Exception, match="broken") as caught:
        list(DataLoader(faulty(fail), 8, num_workers=2))
    assert_mentions(caught.value, "ChecksumError", BAD, last_line_of(fail))


def test_the_cause_of_an_exception_is_shown():
    def fail():
        try:
            decode()
        except ValueError as error:
            raise OSError("unreadable") from error

    printed = "".join(traceback.format_exception(failure_of(faulty(fail), OSError)))
    assert_mentions(printed, "bad header", last_line_of(decode))


@any_workers
@pytest.mark.parametrize("batch_size", [8, None])
@pytest.mark.parametrize("escape", [StopIteration, SystemExit])
def test_an_exception_that_would_end_the_epoch_in_silence(escape, batch_size, workers):
    dataset = faulty(raiser(escape))
    error = failure_of(dataset, RuntimeError, batch_size=batch_size, num_workers=workers)
    assert_mentions(error, escape.__name__, BAD)
    assert error.__cause__ is not None


@any_workers
def test_the_index_is_named_through_a_subset_and_for_other_keys(workers):
    subset = Subset(faulty(decode), range(SIZE))
    assert_mentions(failure_of(subset, ValueError, num_workers=workers), BAD)
    by_name = faulty(decode, at=["cat.jpg"], function=len)
    error = failure_of(by_name, ValueError, sampler=["dog.jpg", "cat.jpg"], num_workers=workers)
    assert_mentions(error, r"cat\.jpg")


@any_workers
def test_an_error_comes_at_its_turn_and_the_iterator_survives(workers):
    iterator = iter(DataLoader(faulty(decode, at=[5], size=12), 2, num_workers=workers))
    assert values([next(iterator), next(iterator)]) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="bad header"):
        next(iterator)
    assert values(iterator) == list(range(6, 12))


def fail_in_second_worker(*_):
    if worker_id() == 1:
        decode()


class FailsToOpen(Stream):
    def __iter__(self):
        fail_in_second_worker()
        return super().__iter__()


@pytest.mark.parametrize(
    ("dataset", "init"),
    [(Computed(), fail_in_second_worker), (FailsToOpen(), None)],
    ids=["worker_init_fn", "iter"],
)
def test_an_error_at_start_comes_at_that_workers_first_batch(dataset, init):
    iterator = iter(DataLoader(dataset, num_workers=2, worker_init_fn=init))
    assert next(iterator).tolist() == [0]
    with pytest.raises(ValueError, match="bad header"):
        next(iterator)


@any_workers
def test_an_error_in_a_stream(workers):
    error = failure_of(Stream(faulty(decode).function, SIZE), ValueError, num_workers=workers)
    assert_mentions(error, "bad header")


@any_workers
def test_an_error_in_a_custom_collate_names_the_batch(workers):
    dataset, collate = Computed(size=SIZE), lambda samples: decode()
    error = failure_of(dataset, ValueError, sampler=[BAD], collate_fn=collate, num_workers=workers)
    assert_mentions(error, "collate", BAD)


MISFITS = {
    "grey image": (RuntimeError, lambda: torch.ones(IMAGE), lambda: torch.ones(1, *IMAGE[1:])),
    "short row": (RuntimeError, lambda: torch.ones(5), lambda: torch.ones(4)),
    "short list": (RuntimeError, lambda: [1, 2], lambda: [1]),
    "none": (TypeError, lambda: 1.5, lambda: None),
}


@any_workers
@pytest.mark.parametrize("first", [BAD, BAD - 3], ids=["first in its batch", "later"])
@pytest.mark.parametrize("name", MISFITS)
def test_a_collate_error_names_the_sample_and_the_field(name, first, workers):
    error_type, usual, misfit = MISFITS[name]
    dataset = Computed(lambda n: {"id": n, "views": {"front": misfit() if n == BAD else usual()}})
    error = failure_of(dataset, error_type, sampler=range(first, SIZE), num_workers=workers)
    assert_mentions(error, BAD, "front")


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda: (n for n in "ab"), "generator"), (threading.Lock, "lock")]
)
def test_a_pickling_error_names_the_sample_and_the_field(make, cause):
    dataset = Computed(lambda n: {"id": n, "caption": make() if n == BAD else "a cat"}, SIZE)
    with pytest.raises(Exception, match="pickl") as caught:
        list(DataLoader(dataset, 8, num_workers=2, collate_fn=list))
    assert_mentions(caught.value, BAD, "caption", cause)


class Unwelcome:
    def __reduce__(self):
        return decode, ()


def test_a_result_that_cannot_be_unpickled_raises():
    with pytest.raises(ValueError, match="bad header"):
        list(DataLoader(Computed(lambda _: Unwelcome()), num_workers=2, collate_fn=list))
