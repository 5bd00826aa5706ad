"""What must hold on a device. `make check-gpu` runs these on hardware, and pytest on `simulated`.

They need no pytest. On hardware each runs in a process of its own.
"""

import gc
import io
import threading
import warnings
from collections import UserDict

import numpy as np
import torch

import stoker
from tests.support.datasets import Computed

LOCAL, BY_BATCH = {"num_workers": 0}, {"num_workers": 2}
BY_SAMPLE = {"num_workers": 2, "schedule": "sample"}
LONG_KERNEL = 20_000_000  # cycles
DECODES = 10
BATCH_BYTES = 4 * 4 * 3 * 64 * 64  # large enough to be lent from a shared buffer


def image(index):
    return torch.full((3, 64, 64), float(index))


def labelled_image(index):
    return image(index), index


class Encoding(UserDict):
    """Moves itself in place, as Hugging Face's BatchEncoding does."""

    def to(self, device):
        self.data = {name: value.to(device) for name, value in self.items()}
        return self


class Boxes(torch.Tensor):
    """A subclass, as torchvision's tv_tensors are."""


class HalfMoved:
    """Leaves a large tensor on the CPU."""

    def __init__(self, moved, left):
        self.moved = moved
        self.left = left

    def to(self, device):
        return HalfMoved(self.moved.to(device), self.left)


class Witness:
    """Notes the thread that moves it. Its `to` works in place, and returns nothing."""

    def to(self, device):
        self.thread = threading.current_thread()


def assert_epoch_is_intact(loader):
    """The step reads each batch long after the loop has dropped it."""
    sums = []
    for images, labels in loader:
        assert not images.is_cpu and not labels.is_cpu
        torch.cuda._sleep(LONG_KERNEL)
        sums.append((images - labels.view(-1, 1, 1, 1)).abs().sum() + labels[0])
    assert torch.stack(sums).tolist() == list(range(0, 4 * len(loader), 4))


def slow_steps_read_their_own_batches():
    for options in (LOCAL, BY_BATCH, BY_SAMPLE):
        with stoker.DataLoader(Computed(labelled_image, 96), 4, device="cuda", **options) as loader:
            assert_epoch_is_intact(loader)
            next(iter(loader))
            assert_epoch_is_intact(loader)


def slow_steps_read_their_own_objects():
    def collate(samples):
        return Encoding(images=torch.stack(samples))

    sums = []
    options = {"collate_fn": collate, "device": "cuda", **BY_BATCH}
    for batch in stoker.DataLoader(Computed(image, 96), 4, **options):
        torch.cuda._sleep(LONG_KERNEL)
        sums.append(batch["images"][0].max())
    assert torch.stack(sums).tolist() == list(range(0, 96, 4))


def few_batches_stay_on_the_device():
    for collate in (torch.stack, lambda samples: Encoding(images=torch.stack(samples))):
        for options in (LOCAL, BY_BATCH):
            loader = stoker.DataLoader(
                Computed(image, 96), 4, collate_fn=collate, device="cuda", **options
            )
            gc.disable()
            try:
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                assert sum(1 for _ in loader) == 24
                assert torch.cuda.memory_allocated() == before
            finally:
                gc.enable()
            batches = (torch.cuda.max_memory_allocated() - before) / BATCH_BYTES
            assert batches <= 6, f"{batches:.0f} batches were on the device at once"


def buffers_are_registered_and_survive_forks():
    with stoker.DataLoader(Computed(labelled_image, 64), 4, num_workers=2, device="cuda") as loader:
        for _ in range(3):
            assert_epoch_is_intact(loader)
        stats = loader.stats()
    assert (stats.device_route, stats.restarts) == ("registered", 0), str(stats)


def late_copies_of_cpu_fields_read_their_own_batches():
    def array(samples):
        return np.full(1 << 16, samples[0], np.float32)

    def half_moved(samples):
        return HalfMoved(torch.zeros(1), torch.from_numpy(array(samples)))

    for collate, field in ((array, torch.from_numpy), (half_moved, lambda batch: batch.left)):
        copies = []
        for batch in stoker.DataLoader(range(32), num_workers=2, collate_fn=collate, device="cuda"):
            torch.cuda._sleep(LONG_KERNEL)
            copies.append(field(batch).cuda(non_blocking=True)[0])
        assert torch.stack(copies).tolist() == list(range(32))


def unusual_tensors_arrive():
    def collate(samples):
        return [
            torch.arange(16).expand(4, -1),
            torch.arange(1 << 16).expand(2, -1),
            image(1).permute(2, 0, 1),
            torch.arange(64.0).view(8, 8)[:, 1],
            torch.tensor([float("nan")]),
            torch.tensor(True),
            torch.zeros(0, 4),
            torch.ones(3, dtype=torch.bfloat16),
            torch.ones(2, 4).as_subclass(Boxes),
        ]

    for options in (LOCAL, BY_BATCH):
        for batch in stoker.DataLoader(range(4), collate_fn=collate, device="cuda", **options):
            for got, expected in zip(batch, collate(None), strict=True):
                assert got.is_cuda and isinstance(got, type(expected))
                plain = [each.as_subclass(torch.Tensor) for each in (got.cpu(), expected)]
                torch.testing.assert_close(*plain, rtol=0, atol=0, equal_nan=True)


def pin_memory_pins():
    for options in (LOCAL, BY_BATCH):
        copies = []
        for batch in stoker.DataLoader(Computed(image, 64), 4, pin_memory=True, **options):
            assert batch.is_pinned()
            torch.cuda._sleep(LONG_KERNEL)
            copies.append(batch.cuda(non_blocking=True)[0].max())
        assert torch.stack(copies).tolist() == list(range(0, 64, 4))


def decoding_leaves_queued_kernels_alone():
    from PIL import Image

    from stoker.readers import DecodeBatch

    file = io.BytesIO()
    Image.new("RGB", (1920, 1080), (200, 90, 30)).save(file, "JPEG")
    packets = [encoded(file.getvalue(), 64)] * 2
    decode, count = DecodeBatch("cuda"), 3 * 1920 * 1080 // 4
    for _ in range(DECODES):
        activations = [torch.ones(count, device="cuda") for _ in packets]
        torch.cuda.synchronize()
        torch.cuda._sleep(10 * LONG_KERNEL)
        sums = [each.sum() for each in activations]
        del activations
        images = decode(packets)
        assert torch.stack(sums).tolist() == [count] * 2
        assert abs(images[1, 0, 9, 9].item() - 200) < 4


def encoded(jpeg, size, crop=None, flip=False):
    """A sample of Images(...).encoded(), without the CPU decoders that Images asks for."""
    from stoker.readers.images import decode_batch, geometry

    return decode_batch.pack(jpeg, geometry.CropOptions.checked(size, crop, flip), "an image")


def a_dataset_of_cuda_tensors_gets_spawned_workers():
    dataset = torch.utils.data.TensorDataset(torch.arange(16.0, device="cuda"))
    loader = stoker.DataLoader(dataset, 4, num_workers=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stoker.StokerWarning)
        assert [value for (batch,) in loader for value in batch.tolist()] == list(range(16))
    assert loader.stats().start_method != "fork"


def no_context_is_made_on_another_gpu():
    for options in (LOCAL, BY_BATCH):
        with stoker.DataLoader(Computed(image, 16), 4, device="cuda:1", **options) as loader:
            assert {batch.device.index for batch in loader} == {1}
        assert not torch._C._cuda_hasPrimaryContext(0)


def mps_is_used_from_one_thread():
    def collate(samples):
        return torch.stack(samples), torch.tensor([0.5], dtype=torch.float64), Witness()

    sums = []
    for images, floats, witness in stoker.DataLoader(
        Computed(image, 256), 4, num_workers=2, collate_fn=collate, device="mps"
    ):
        assert images.device.type == "mps" and floats.is_cpu
        assert witness.thread is threading.current_thread()
        sums.append((images[0] * 2).max())
    assert torch.stack(sums).tolist() == list(range(0, 512, 8))


QUICK = [
    slow_steps_read_their_own_batches,
    slow_steps_read_their_own_objects,
    few_batches_stay_on_the_device,
    buffers_are_registered_and_survive_forks,
    late_copies_of_cpu_fields_read_their_own_batches,
    unusual_tensors_arrive,
    pin_memory_pins,
    no_context_is_made_on_another_gpu,
]
ON_CUDA = [
    *QUICK,
    decoding_leaves_queued_kernels_alone,
    a_dataset_of_cuda_tensors_gets_spawned_workers,
]
ON_MPS = [mps_is_used_from_one_thread]
