"""device= and pin_memory on the simulated device, working and broken."""

import gc
import hashlib
import threading
import warnings

import pytest
import torch

from stoker import DataLoader, StokerWarning
from stoker.engine import device_copy
from tests.device import checks
from tests.device.checks import (
    BY_BATCH,
    BY_SAMPLE,
    LOCAL,
    assert_epoch_is_intact,
    image,
    labelled_image,
)
from tests.device.simulated import Gpu
from tests.support.datasets import Computed, raiser
from tests.support.events import eventually

pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.fixture
def install(monkeypatch):
    installed = []

    def patch(owner, name, value):
        monkeypatch.setattr(owner, name, value, raising=False)

    def install(kind="cuda", seed=0, *, with_accelerator=True, with_nvjpeg=False):
        installed.append(gpu := Gpu(kind, seed))
        if with_nvjpeg:
            gpu.install_nvjpeg(patch)
        gpu.install(patch, with_accelerator=with_accelerator)
        return gpu

    yield install
    gc.collect()
    device_copy._side_stream.cache_clear()
    assert not any(gpu.registered for gpu in installed)


@pytest.fixture
def gpu(install):
    return install()


def loader(size=64, **options):
    return DataLoader(Computed(labelled_image, size), 4, device="cuda", **(options or BY_BATCH))


@pytest.mark.parametrize("check", checks.QUICK)
def test_a_check(check, install):
    install(seed=len(check.__name__))
    check()


@pytest.mark.parametrize(
    "check", [checks.slow_steps_read_their_own_objects, checks.no_context_is_made_on_another_gpu]
)
def test_a_check_under_an_older_torch(check, install):
    install(seed=1, with_accelerator=False)
    check()


@pytest.mark.parametrize("call", ["synchronize", "record_stream"])
def test_the_checks_fail_without(call, gpu):
    gpu.ignores.add(call)
    with pytest.raises(AssertionError):
        checks.slow_steps_read_their_own_batches()


def test_mps_is_used_from_the_loops_thread_alone(install):
    gpu = install("mps")
    checks.mps_is_used_from_one_thread()
    assert gpu.threads == {threading.current_thread()}


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_device_with_no_index_is_the_loops_current_one(kind, install):
    gpu = install(kind)
    gpu.set_device(1)
    with DataLoader(Computed(image, 16), 4, num_workers=2, device=kind) as batches:
        assert {batch.device for batch in batches} == {torch.device(kind, 1)}
    assert gpu.contexts == {1}
    assert batches.stats().device_route == ("registered" if kind == "cuda" else "pinned")


def falls_back(batches, match):
    """The route that it ends on, after one warning and two intact epochs."""
    with batches, pytest.warns(StokerWarning, match=match) as caught:
        for _ in range(2):
            assert_epoch_is_intact(batches)
    assert [each.message.kind for each in caught if each.category is StokerWarning] == ["device"]
    assert batches.stats().device_note in str(batches.stats())
    return batches.stats().device_route


@pytest.mark.parametrize("allowed", [0, 2])
def test_a_refused_registration_falls_back_to_pinned_copies(allowed, gpu):
    gpu.registrations_left = allowed
    assert falls_back(loader(), "could not be registered.*error 2") == "pinned"
    assert gpu.registrations == allowed + 1


def test_wrong_bytes_from_registered_memory_fall_back_to_pinned_copies(gpu):
    gpu.corrupts = lambda source, stream: gpu.is_registered(source)
    assert falls_back(loader(), "differed") == "pinned"


def test_a_registration_that_goes_stale_is_noticed_at_its_reuse(gpu):
    gpu.has_stale_registrations = True
    assert falls_back(loader(), "differed") == "pinned"


@pytest.mark.parametrize("options", [LOCAL, BY_BATCH])
def test_wrong_bytes_on_the_side_stream_fall_back_to_the_loops(options, gpu):
    gpu.corrupts = lambda source, stream: stream is not gpu.streams[0]
    assert falls_back(loader(32, **options), "differed") == "plain"


def test_a_buffer_is_registered_once_even_after_a_break(gpu):
    with loader(160) as batches:
        assert_epoch_is_intact(batches)
        before = gpu.unregistrations
        for _ in range(5):
            next(iter(batches))
        # An epoch's end may drop a spare buffer. Without reuse, each break would drop them all.
        assert gpu.unregistrations - before <= 6
        assert gpu.registrations <= 14


def test_batches_that_keep_growing_are_seldom_registered_anew(gpu):
    rising = Computed(lambda index: torch.full((20_000 + 200 * index,), index), 100)
    with DataLoader(rising, num_workers=1, device="cuda") as batches:
        assert [batch[0, -1].item() for batch in batches] == list(range(100))
    assert gpu.registrations < 20


def test_a_loader_that_loses_its_device_gives_pageable_batches(gpu):
    with loader() as batches:
        assert_epoch_is_intact(batches)
        batches.device = None
        assert not any(images.is_pinned() for images, _ in batches)


def test_an_object_that_may_hide_tensors_moves_on_the_loops_stream(gpu):
    class Graph:
        def __init__(self, native):
            self.features = image(1)
            self.native = native

        def to(self, device):
            self.stream = gpu.current_stream()
            self.features = self.features.to(device)

    samples = [Graph(hashlib.md5()), Graph("a name")]
    hiding, plain = DataLoader(samples, None, collate_fn=lambda graph: graph, device="cuda")
    assert hiding.features.is_cuda and plain.features.is_cuda
    assert hiding.stream is gpu.streams[0] is not plain.stream


class Unmovable:
    to = raiser(torch.OutOfMemoryError)


@pytest.mark.parametrize("options", [LOCAL, BY_SAMPLE])
def test_a_copy_that_fails_midway_is_waited_for_and_freed(options, gpu):
    def collate(samples):
        unmovable = Unmovable()
        unmovable.pixels = image(1)
        return torch.stack(samples), unmovable

    gc.disable()
    try:
        with DataLoader(Computed(image, 4), 4, collate_fn=collate, device="cuda", **options) as one:
            try:
                next(iter(one))
            except torch.OutOfMemoryError:
                assert gpu.allocated and not any(stream.pending for stream in gpu.streams)
        assert gpu.peak and eventually(lambda: not gpu.allocated, within=3)
    finally:
        gc.enable()


def test_decoding_leaves_queued_kernels_alone(install, monkeypatch):
    pytest.importorskip("torchvision")
    gpu = install(with_nvjpeg=True)
    monkeypatch.setattr(checks, "DECODES", 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        checks.decoding_leaves_queued_kernels_alone()
        gpu.ignores.add("synchronize")
        with pytest.raises(AssertionError):
            checks.decoding_leaves_queued_kernels_alone()
