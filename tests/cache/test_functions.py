"""`stoker.cached`: what is in the key, what comes back, and what is refused."""

import asyncio
import functools
import multiprocessing
import os
import pickle
import random
import sqlite3
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

import stoker
from stoker.cache.context import Caching
from stoker.cache.host import CacheSpec
from stoker.fetch.rng_state import fingerprint
from stoker.images import FastImages
from tests.support.compare import assert_same, record_run
from tests.support.datasets import Computed
from tests.support.messages import assert_mentions, warns_once
from tests.support.optional import optional

tv_tensors = optional("torchvision.tv_tensors")

SCALE = 1
CALLS = 0
Pair = namedtuple("Pair", "first second")


def epoch(work, *, has_threads=False):
    """What `work` returns under a new fetcher's cache, and that fetcher's counts."""
    spec = CacheSpec(64 << 20, None)
    caching = Caching(spec, FastImages(False), fingerprint, has_threads=has_threads)
    with caching:
        return work(), caching.session.take()


def hits(work, expected):
    result, counts = epoch(work)
    assert_same(result, expected)
    assert counts.warnings == ()
    return counts.hits


def cube(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def read_only(array):
    array.flags.writeable = False
    return array


RESULTS = {
    "none": lambda: None,
    "bytes": lambda: bytes(range(256)) * 9,
    "tokens": lambda: {"ids": [1, 2, 3], "text": "é"},
    "small array": lambda: np.arange(6, dtype=np.int16).reshape(2, 3),
    "small tensor": lambda: torch.arange(6).reshape(3, 2),
    "scalars": lambda: Pair(np.float32(2), [torch.tensor(1.5), np.array(3), torch.empty(0, 2)]),
    "volume": lambda: cube(70, 70, 70),
    "fortran": lambda: np.asfortranarray(cube(40, 30, 20)),
    "permuted": lambda: cube(40, 30, 20).transpose(1, 2, 0),
    "big-endian": lambda: cube(9, 9).astype(">f4"),
    "read-only": lambda: [read_only(cube(3, 3)), read_only(cube(70, 70, 70))],
    "channels last": lambda: torch.from_numpy(cube(300, 300, 3)).permute(2, 0, 1),
    "one channel": lambda: torch.from_numpy(cube(5, 5, 1)).permute(2, 0, 1),
    "bfloat16": lambda: (torch.ones(3, 5, dtype=torch.bfloat16), torch.ones(3, dtype=torch.bool)),
    "subclass": lambda: tv_tensors.Mask(torch.from_numpy(cube(70, 70, 70))),
    "objects": lambda: np.array(["a", None]),
}


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [value] if isinstance(value, np.ndarray | torch.Tensor) else []


def layout(leaf):
    return (leaf.strides, leaf.flags.writeable) if isinstance(leaf, np.ndarray) else leaf.stride()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_comes_back_as_it_was_however_its_copies_are_changed(name, route):
    load = stoker.cached(RESULTS[name])
    expected = RESULTS[name]()

    def work():
        for _ in range(3):
            result = load()
            assert_same(result, expected)
            assert list(map(layout, leaves(result))) == list(map(layout, leaves(expected)))
            for leaf in leaves(result):
                if isinstance(leaf, torch.Tensor) or leaf.flags.writeable:
                    leaf[...] = 7

    assert hits(work, None) == 2


def test_of_a_view_only_its_elements_are_kept():
    load = stoker.cached(lambda: (cube(99, 99, 99)[5, ::2], torch.ones(999, 999)[:, 3]))
    assert epoch(load)[1].used < 64 << 10
    assert hits(load, load()) == 1


def test_arguments_that_differ_never_share_a_result():
    describe = stoker.cached(lambda *args, **kwargs: repr((args, kwargs)))
    arrays = [np.zeros(2), np.zeros(2, np.int64), np.zeros((1, 2)), np.ones(2), torch.zeros(2)]
    given = [1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: 1}, np.int64(1), 0.0, -0.0, *arrays]

    def work():
        return [(describe(each), describe(each, "a"), describe(a=each)) for each in given]

    assert [hits(work, work()) for _ in range(2)] == [0, 3 * len(given)]


def test_the_key_covers_code_helpers_closures_defaults_and_globals():
    def defined(body, helper="x", scale=1, default=0):
        names = {"stoker": stoker, "SETTINGS": {"scale": scale}, "__name__": "notebook"}
        source = f"def helper(x): return {helper} * SETTINGS['scale']\n"
        exec(f"{source}@stoker.cached\ndef load(x, y={default}): return {body}", names)
        return names["load"]

    def adding(amount):
        return stoker.cached(lambda x: x + amount[0])

    loads = [defined("x + 1"), defined("x + 2"), defined("x + y"), defined("x + y", default=4)]
    loads += [defined("helper(x)"), defined("helper(x)", "-x"), defined("helper(x)", scale=9)]
    loads += [adding([5]), adding([6]), stoker.cached(functools.partial(pow, 2))]
    loads += [stoker.cached(functools.partial(pow, 3))]
    expected = [load(3) for load in loads]
    assert [hits(lambda: [load(3) for load in loads], expected) for _ in range(2)] == [
        0,
        len(loads),
    ]
    assert hits(lambda: defined("x + 1")(3), 4) == 1


def test_a_global_that_changes_within_an_epoch_is_seen(monkeypatch):
    load = stoker.cached(lambda x: x * SCALE)

    def work():
        first = load(3)
        monkeypatch.setitem(globals(), "SCALE", 2)
        return first, load(3)

    assert hits(work, (3, 6)) == 0


class Volumes:
    def __init__(self, names, size=1):
        self.names = names
        self.options = {"size": size}
        self.epoch = 0
        self.lock = threading.Lock()
        self.database = sqlite3.connect(":memory:").close  # cannot be pickled, and is never used

    @property
    def size(self):
        return self.options["size"]

    def name(self, index):
        with self.lock:
            return self.names[index]

    @stoker.cached
    def load(self, index):
        return self.name(index) * self.size


class Shouting(Volumes):
    def name(self, index):
        return super().name(index).upper()


def test_self_counts_by_its_class_and_the_attributes_in_use():
    names = [str(number) + "a" for number in range(999)]
    first = Volumes(names)
    assert hits(lambda: first.load(1), "1a") == 0
    first.epoch += 1
    assert hits(lambda: (first.load(1), Volumes(list(names)).load(1)), ("1a", "1a")) == 2
    assert hits(lambda: Volumes(names[::-1]).load(1), "997a") == 0
    assert (
        hits(lambda: [Shouting(n).load(0) for n in (names, ["b"], names)], ["0A", "B", "0A"]) == 1
    )

    def resized():
        before = first.load(1)
        first.options["size"] = 2
        return before, first.load(1)

    assert hits(resized, ("1a", "1a1a")) == 1
    names[1] = "b"
    assert hits(lambda: first.load(1), "bb") == 0


class Indirect:
    def __init__(self, value):
        self.value = value

    @stoker.cached
    def by_name(self):
        return getattr(self, "value")  # noqa: B009

    @stoker.cached
    def in_closure(self):
        return (lambda: self.value)()

    @stoker.cached
    def by_dict(self):
        return self.__dict__["value"]

    @stoker.cached
    def by_alias(self):
        other = self
        return other.value

    @stoker.cached
    @torch.no_grad()
    def decorated(self):
        return self.value

    @staticmethod
    @stoker.cached
    def static(holder):
        return holder.value


@pytest.mark.parametrize("name", ["by_name", "in_closure", "by_dict", "by_alias", "decorated"])
def test_all_of_self_counts_where_it_is_handed_on(name):
    assert hits(lambda: [getattr(Indirect(n), name)() for n in (1, 2, 1)], [1, 2, 1]) == 1


class Counting:
    def __init__(self):
        self.calls = 0
        self.log = []
        self.shared = multiprocessing.Value("i", 0)
        self.database = None

    @stoker.cached
    def load(self, index):
        global CALLS
        CALLS += 1
        self.calls += 1
        self.log.append(index)
        with self.shared.get_lock():
            self.shared.value += 1
        self.database = self.database or sqlite3.connect(":memory:")
        return self.database.execute("select ?", [index]).fetchone()[0]


def test_counters_logs_and_handles_that_the_method_makes_are_no_part_of_the_key():
    first, second = Counting(), Counting()
    found = [
        hits(lambda o=o: [o.load(n) for n in range(3)], [0, 1, 2]) for o in (first, first, second)
    ]
    first.database.close()
    assert (found, first.calls, second.calls) == ([0, 3, 3], 3, 0)


def test_what_cannot_be_compared_asks_for_a_key_which_then_serves():
    class Rows:
        def __init__(self, name):
            self.name = name
            self.rows = memoryview(name.encode())

        def read(self, index):
            return self.rows[index]

        bare = stoker.cached(read)
        keyed = stoker.cached(key=lambda self, index: (self.name, index))(read)

    result, counts = epoch(lambda: [Rows(name).bare(0) for name in "aba"])
    (warning,) = counts.warnings
    assert_mentions(warning, r"Rows\.read is not cached", r"self\.rows", "key=")
    assert (result, counts.hits) == ([97, 98, 97], 0)
    assert hits(lambda: [Rows(name).keyed(0) for name in "aba"], [97, 98, 97]) == 1


def test_a_file_that_an_argument_names_is_read_again_when_it_changes(tmp_path, settled):
    read = stoker.cached(lambda row: open(row["path"]).read())  # noqa: SIM115
    path = tmp_path / "a.txt"
    for number in range(2):
        path.write_text(str(number))
        os.utime(path, (number, number))
        assert hits(lambda: [read({"path": str(path)}) for _ in "ab"], [str(number)] * 2) == 1


def own_draws():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: random.random(),
        lambda: lambda: np.random.randn(),
        lambda: lambda: torch.rand(1),
        lambda: lambda: stoker.rng().random(),
        own_draws,
    ],
    ids=["random", "numpy", "torch", "stoker", "own"],
)
def test_a_function_that_draws_is_not_cached(make):
    def run(decorate, **options):
        draw = decorate(make())
        return record_run(stoker.DataLoader(Computed(lambda _: draw(), 6), 3, **options))

    with warns_once("not cached", "draws random numbers"):
        assert_same(run(stoker.cached, cache="1M"), run(lambda function: function))


def test_a_key_does_not_hide_the_draws_of_a_generator_that_the_function_names():
    draw = stoker.cached(own_draws(), key=lambda: 0)
    (first, second), counts = epoch(lambda: (draw(), draw()))
    assert first != second and "draws random numbers" in counts.warnings[0]


def test_under_threads_another_threads_draws_are_told_from_its_own():
    @stoker.cached
    def pure(index):
        other = threading.Thread(target=random.random)
        other.start()
        other.join()
        return index

    flip = stoker.cached(lambda index: random.random() < 0.5)
    for expected in (0, 40):
        _, counts = epoch(lambda: list(map(pure, range(40))), has_threads=True)
        assert (counts.hits, counts.warnings) == (expected, ())
    random.seed(0)
    for _ in range(2):
        _, counts = epoch(lambda: list(map(flip, range(40))), has_threads=True)
        assert (counts.hits, len(counts.warnings)) == (0, 1)


def test_errors_are_raised_each_time_and_unpicklable_results_returned():
    fail, odd = stoker.cached(lambda: 1 / 0), stoker.cached(lambda: memoryview(b"a"))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            epoch(fail)
    result, counts = epoch(lambda: [odd(), odd()])
    assert (result, len(counts.warnings)) == ([b"a", b"a"], 1)
    assert "cannot be pickled" in counts.warnings[0]


class Downloads(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    @stoker.cached
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return index


def test_a_coroutine():
    with stoker.DataLoader(Downloads(), 8, threads=4, cache="1M") as loader:
        assert [batch.tolist() for _ in range(2) for batch in loader] == [list(range(8))] * 2
        assert loader.stats().cache_hits == 8


@stoker.cached
def documented(path):
    """Words."""
    with path.open("a") as file:
        file.write("x")


def test_elsewhere_it_is_just_the_function(tmp_path):
    path = tmp_path / "calls"
    list(stoker.DataLoader(Computed(lambda _: documented(path) or 0, 2)))
    documented(path)
    assert (path.read_text(), documented.__doc__) == ("xxx", "Words.")
    assert pickle.loads(pickle.dumps(documented)) is documented
    assert Indirect.static(Indirect(4)) == 4


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: stoker.cached("8G"),
        lambda: stoker.cached(Volumes),
        lambda: stoker.cached(key="path"),
        lambda: stoker.cached(lambda: (yield)),
    ],
)
def test_misuse_is_refused_where_it_is_written(misuse):
    with pytest.raises(TypeError, match=r"key=|yields"):
        misuse()
