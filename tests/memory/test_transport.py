"""Whatever a worker makes arrives whole, and stays as it is for as long as anyone holds it."""

import copy
import dataclasses
import gc
import itertools
import multiprocessing
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from stoker import DataLoader
from tests.support.compare import assert_like_torch, assert_same, assert_scenario_like_torch
from tests.support.datasets import IMAGE, Computed, InWorkers, image, labelled_image
from tests.support.messages import stoker_warnings
from tests.support.optional import optional
from tests.support.processes import linux_only

Image = optional("PIL.Image")

pytestmark = pytest.mark.usefixtures("route")

VIEWS = {
    "batch": lambda batch: batch,
    "slice": lambda batch: batch[:, 2, 5:9],
    "detached": lambda batch: batch.detach(),
    "numpy": lambda batch: batch.numpy()[:, 1],
    "dlpack": torch.from_dlpack,
    "memoryview": lambda batch: memoryview(batch.numpy()),
    "storage": lambda batch: batch.untyped_storage(),
}


def numbers_in(view):
    if isinstance(view, torch.UntypedStorage):
        view = torch.empty(0).set_(view)
    array = np.asarray(view)
    return array.min(), array.max()


def as_array(batch):
    return np.stack(batch)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("shape", [(3, 9, 2), IMAGE], ids=["small", "large"])
def test_kept_views_never_change(shape, persistent):
    dataset = InWorkers(Computed(lambda index: torch.full(shape, float(index)), 45))
    loader = DataLoader(dataset, shuffle=True, num_workers=2, persistent_workers=persistent)
    kept = []
    for _ in range(2):
        # Dropping some batches gives the loader buffers that it may reuse.
        for name, batch in zip(itertools.cycle([*VIEWS, None, None]), loader):
            if name:
                kept.append((name, VIEWS[name](batch), batch.max().item()))
    del loader, batch
    gc.collect()
    assert len(kept) == 70
    for name, view, number in kept:
        assert numbers_in(view) == (number, number), name


@pytest.mark.parametrize("collate", [None, as_array, list])
def test_every_batch_can_be_kept_and_written_to(collate):
    batches = list(DataLoader(Computed(image, 40), 2, num_workers=2, collate_fn=collate))
    rows = [row for batch in batches for row in batch]
    for row in rows:
        row += 0.5
    assert [numbers_in(row) for row in rows] == [(n + 0.5, n + 0.5) for n in range(40)]


def test_writing_to_a_batch_reaches_neither_the_dataset_nor_a_later_epoch():
    loader = DataLoader([image(n) for n in range(6)], 2, num_workers=2, persistent_workers=True)
    for _ in range(3):
        for step, batch in enumerate(loader):
            assert numbers_in(batch) == (2 * step, 2 * step + 1)
            batch.fill_(-1)


def test_a_batch_is_an_ordinary_tensor():
    images, labels = next(iter(DataLoader(Computed(labelled_image), 2, num_workers=1)))
    expected = torch.stack([image(0), image(1)])
    assert images.is_contiguous()
    assert images.untyped_storage().nbytes() == images.nbytes
    assert labels.untyped_storage().nbytes() == labels.nbytes
    assert_same(pickle.loads(pickle.dumps(images)), expected)
    assert_same(copy.deepcopy(images), expected)
    assert_same(images.share_memory_(), expected)
    images.requires_grad_().sum().backward()
    assert_same(images.grad, torch.ones_like(expected))


@linux_only
def test_a_batch_on_loan_at_a_fork_stays_intact_in_the_child(flag):
    loader = DataLoader(Computed(image, 40), 2, num_workers=2, persistent_workers=True)
    iterator = iter(loader)
    held = [next(iterator)]

    def check_later():
        flag.wait()
        assert numbers_in(held[0]) == (0, 1)

    child = multiprocessing.get_context("fork").Process(target=check_later)
    child.start()
    held.clear()
    assert sum(1 for _ in iterator) == 19
    flag.set()
    child.join()
    assert child.exitcode == 0


def test_kept_batches_can_be_the_dataset_of_another_loader():
    first = DataLoader(Computed(image, 24), 2, num_workers=2, persistent_workers=True)
    kept = list(first)
    second = iter(DataLoader(kept, None, num_workers=1, prefetch_factor=1))
    kept[:] = [None] * len(kept)
    for batch in first:
        batch.fill_(-1)
    assert [numbers_in(batch) for batch in second] == [(n, n + 1) for n in range(0, 24, 2)]


class Remembering:
    """Mixes each batch with one from three steps before, as a memory bank does."""

    def __init__(self):
        self.earlier = []

    def __call__(self, samples):
        batch = default_collate(samples)
        self.earlier = [*self.earlier[-3:], batch]
        return batch, self.earlier[0] + 1000


def test_a_collate_that_keeps_its_earlier_results():
    def scenario(cls):
        loader = cls(Computed(image, 48), 2, num_workers=2, collate_fn=Remembering())
        return [[numbers_in(part) for part in batch] for batch in loader]

    assert_scenario_like_torch(scenario)


@linux_only  # torch shares the buffer among fresh interpreters, which then race
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shape", [(4,), IMAGE], ids=["small", "large"])
@pytest.mark.parametrize("handle", [lambda x: x, torch.Tensor.numpy, torch.Tensor.detach])
def test_a_dataset_that_reuses_one_buffer(handle, shape, workers):
    buffer = torch.zeros(shape)
    dataset = Computed(lambda index: handle(buffer.fill_(index)), 12)
    with stoker_warnings():
        assert_like_torch(dataset, [None], batch_size=3, num_workers=workers)


@dataclasses.dataclass
class Example:
    pixels: torch.Tensor
    mask: np.ndarray
    name: str


class Tagged(torch.Tensor):
    pass


class Grid(np.ndarray):
    pass


def ramp(index):
    return torch.arange(float(np.prod(IMAGE))).reshape(IMAGE) + index


def tagged(index):
    tensor = ramp(index).as_subclass(Tagged)
    tensor.tag = index
    return tensor


RESULTS = {
    "dataclass": lambda n: Example(ramp(n), ramp(n).numpy() > 9, f"example {n}"),
    "pillow": lambda n: [Image.new(mode, (400, 300), n) for mode in ("RGB", "P", "F")],
    "detection": lambda n: [{"boxes": torch.rand(k, 4), "id": torch.tensor(k)} for k in range(n)],
    "growing": lambda n: torch.arange(8 ** (n + 1)),
    "sparse": lambda n: [torch.eye(n + 1).to_sparse(), torch.eye(n + 1).to_sparse_csr()],
    "nested": lambda n: torch.nested.nested_tensor([torch.ones(n + 1), torch.zeros(2)]),
    "subclasses": lambda n: [tagged(n), torch.nn.Parameter(ramp(n)), ramp(n).numpy().view(Grid)],
    "requires grad": lambda n: ramp(n).requires_grad_(),
    "rare dtypes": lambda n: [ramp(n).to(torch.float8_e4m3fn), ramp(n).to(torch.uint16)],
    "views": lambda n: [ramp(n)[1, 2], ramp(n).permute(1, 2, 0), ramp(n)[0, 0].expand(900, 160)],
    "odd arrays": lambda n: [
        np.asfortranarray(ramp(n).numpy()),
        ramp(n).numpy()[::-1],
        ramp(n).numpy().astype(">f8"),
        np.full(40_000, n, "datetime64[s]"),
        np.full(40_000, n, [("a", "i4"), ("b", "f4")]),
        np.array([n, "text", None], object),
        np.array(["word"] * 20_000),
        np.broadcast_to(np.int64(n), (300, 300)),
    ],
    "plain python": lambda n: (None, {n}, 1j, bytes([n]) * 400_000, bytearray(400_000), "é" * n),
}


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
@pytest.mark.parametrize("name", RESULTS)
def test_a_custom_result_arrives_as_under_torch(name):
    assert_like_torch(
        Computed(RESULTS[name], 6), [None], batch_size=2, num_workers=1, collate_fn=tuple
    )


def test_attributes_and_identities_within_a_result_survive():
    def load(index):
        tensor, array = ramp(index), np.ones(IMAGE)
        return tensor, tensor, array, array, tagged(index)

    ((sample,),) = DataLoader(Computed(load), sampler=[7], num_workers=1, collate_fn=list)
    assert sample[0] is sample[1]
    assert sample[2] is sample[3]
    assert sample[4].tag == 7


@pytest.mark.filterwarnings("ignore:.*Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_batch_is_freed_when_the_loop_drops_it(layout):
    blocks = {"blocksize": (2, 2)} if "b" in layout else {}

    def load(index):
        return (torch.eye(4) * index).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)

    (batch,) = DataLoader(Computed(load), None, sampler=[3], num_workers=1)
    assert_same(batch, load(3))
    reference = weakref.ref(batch)
    del batch
    assert reference() is None
