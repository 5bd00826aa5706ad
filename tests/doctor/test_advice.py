"""The code that the doctor gives to paste, where no argument of the loader's is enough."""

from types import SimpleNamespace

import pytest
import torch

from stoker.doctor.records import (
    CacheUse,
    Call,
    ContainerSize,
    Frame,
    Function,
    Note,
    ResourceSample,
    Stack,
)
from tests.doctor.loops import FILE, NAME, READ, SITE, SOURCE, TRAINER, Loop

DATASET = "".join(SOURCE.splitlines(keepends=True)[:-1])


def advice(loop):
    return [finding for finding in loop.judged().findings if finding.kind == "advice"]


def pasted(code, **names):
    exec(code, names)
    return names


def in_a_transform(name, *, below_users_line):
    loop = Loop(4, source=f"{SOURCE}steps = [\n    T.{name}(\n  3),\n]\n").epoch(sample=0.02)
    frames = [Frame(FILE, READ, "__getitem__", True)] * below_users_line
    frames.append(Frame("/venv/site-packages/torchvision/t.py", 90, "forward", False, name))
    return loop.add(*(Stack(pid, READ, frames) for pid in loop.pids))


@pytest.mark.parametrize("below_users_line", [False, True])
def test_a_slow_transform_is_moved_to_the_device_and_never_cached(below_users_line):
    loop = in_a_transform("GaussianBlur", below_users_line=below_users_line)
    assert loop.judged().findings[0].location.file == FILE
    (found,) = advice(loop)
    assert found.location.line == 8

    transforms = SimpleNamespace(GaussianBlur=lambda size: lambda image: image * size)
    samples = [(torch.rand(3, 8, 8), 7)] * 2
    code = found.code.replace("cuda", "cpu").replace("num_workers=2", "num_workers=0")
    ((images, labels),) = pasted(code, T=transforms, Rows=lambda _: samples)["loader"]
    assert labels.tolist() == [7, 7]
    assert torch.equal(images, 3 * torch.stack([image for image, _ in samples]))


def test_a_transform_that_gives_samples_their_shape_stays_in_the_dataset():
    _, other = advice(in_a_transform("RandomResizedCrop", below_users_line=True))
    assert 'executor="ray"' in other.code


@pytest.mark.parametrize("dataset", ['Rows("a")', "rows"])
def test_samples_that_never_change_are_loaded_once(dataset):
    source = f"{DATASET}loader = DataLoader({dataset}, 8)"
    _, found = advice(Loop(4, source=source).epoch(sample=0.02))

    class Rows:
        def __init__(self, name):
            pass

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index

    loader = pasted(found.code, Rows=Rows, rows=Rows("a"))["loader"]
    assert [batch.tolist() for _ in range(2) for batch in loader] == [list(range(8))] * 2
    assert loader.stats().cache_hits == 8


def test_decoding_that_a_cache_would_keep_gets_one_of_the_right_size():
    loop = in_a_transform("RandomResizedCrop", below_users_line=True)
    found = advice(loop.add(CacheUse(NAME, 1 / 800, 0, 0, 100 * 500_000, 0.5)))[0]
    assert 'cache="41G"' in found.code and "37.3 GiB" in found.message
    assert found.gain == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("capacity", "count"), [(1 << 30, 1), (40 << 30, 0)])
def test_a_cache_that_is_too_small_gets_a_larger_size(capacity, count):
    loop = in_a_transform("RandomResizedCrop", below_users_line=True)
    found = advice(loop.add(CacheUse(NAME, 1 / 800, capacity, 100 * 500_000, 0, 0)))
    assert sum('cache="41G"' in each.code for each in found) == count


def test_a_slow_sampler_gets_no_threads():
    loop = Loop(2).epoch(0)
    for _ in range(20):
        ended = loop.spend(None, loop.now, 0.05, "loop", READ, cpu=0)
        loop.add(Call(NAME, loop.now, ended, "batch")).now = ended + 0.005
    (found,) = advice(loop)
    assert (found.location.line, "training process" in found.message) == (READ, True)


@pytest.mark.parametrize(("workers", "needed"), [(0, False), (2, False), (2, True)])
def test_tiny_batches_get_no_more_workers(workers, needed):
    loop = Loop(workers, needs_workers=needed).epoch(0)
    for _ in range(500):
        ended = loop.spend(None, loop.now, 0.001, "receive", READ)
        loop.add(Call(NAME, loop.now, ended, "batch")).now = ended + 0.0001
    loop.add(*(Stack(pid, READ, []) for pid in {TRAINER, *loop.pids}))
    expected = "8, num_workers=0)" if workers and not needed else '"a"), 64,'
    assert expected in advice(loop)[0].code


def test_the_cache_of_a_function_is_bounded_at_its_decorator():
    loop = Loop(1, source=f"{SOURCE}@functools.cache\ndef read(index):\n    pass\n").epoch(step=0.1)
    loop.records[0] = loop.records[0]._replace(functions=(Function(FILE, 7, 9, "read"),))
    for n in range(50):
        at, size = 1000 + 0.08 * n, (400 + 4 * n) << 20
        loop.add(ResourceSample(NAME, loop.pids[0], 0, at, size, size, 1))
        loop.add(ContainerSize(NAME, loop.pids[0], at, "read.cache", "dict", n))
    assert [finding.location.line for finding in loop.judged().findings] == [7, 7]
    assert advice(loop)[0].code == "@functools.lru_cache(maxsize=100)"


@pytest.mark.parametrize(("imports", "count"), [("", 1), ("from stoker import DataLoader", 0)])
def test_a_script_that_was_repaired_is_told_to_use_stoker(imports, count):
    loop = Loop(2, source=SOURCE + imports).epoch(step=0.2)
    found = advice(loop.add(Note(NAME, 1000, "repair", "It was reopened.", [])))
    assert ["from stoker import DataLoader" in each.code for each in found] == [True] * count


def test_the_right_one_of_two_loaders_on_a_line_is_rewritten():
    line = "train, val = DataLoader(a, 8), DataLoader(b, 8)"
    site = [Frame(FILE, SITE, "<module>", True, column=line.index("DataLoader(b"))]
    loop = Loop(source=DATASET + line, site=site).epoch(sample=0.01)
    assert advice(loop)[0].code.endswith("\nval = DataLoader(b, 8, num_workers=4)")


def test_a_subclass_is_reported_where_it_is_made_and_changed_in_its_init():
    source = f"{DATASET}super().__init__(d, 8, True, None, None, 0)\nloader = Mine(d)\n"
    site = [Frame(FILE, SITE + 1, "<module>", True), Frame(FILE, SITE, "__init__", True)]
    loop = Loop(source=source, site=site).epoch(sample=0.01)
    assert loop.judged().location.line == SITE + 1
    assert advice(loop)[0].code.endswith("super().__init__(d, 8, True, None, None, 4)")
