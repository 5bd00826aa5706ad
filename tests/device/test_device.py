"""device= and batch_transform. Only the last tests need a GPU."""

import collections
import contextlib
import dataclasses
import threading
import types
from collections.abc import MutableMapping

import pytest
import torch

from stoker import DataLoader
from stoker.engine import staging
from tests.support.compare import assert_same, values
from tests.support.datasets import Computed, Stream, faulty, image, labelled_image, raiser
from tests.support.events import eventually
from tests.support.messages import assert_mentions
from tests.support.processes import isolated, wait_until_idle, worker_pids
from tests.support.samples import Pair

pytestmark = pytest.mark.usefixtures("one_torch_thread")

LOCAL, BY_BATCH = {"num_workers": 0}, {"num_workers": 2}
BY_SAMPLE = {"num_workers": 2, "schedule": "sample"}
everywhere = pytest.mark.parametrize(
    "options", [LOCAL, BY_BATCH, BY_SAMPLE], ids=["local", "batch", "sample"]
)
in_workers = pytest.mark.parametrize("options", [BY_BATCH, BY_SAMPLE], ids=["batch", "sample"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    tensor: torch.Tensor
    name: str


class Slotted:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


class Holder:
    """Keeps its lengths on the CPU, as a PackedSequence does."""

    def __init__(self, data, lengths):
        self.data, self.lengths = data, lengths

    def to(self, device):
        return Holder(self.data.to(device), self.lengths)


class Fields(MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


def nest(tensor):
    return {
        "lists": [(tensor + 1, "text"), Pair(tensor + 2, None), collections.deque([tensor + 3])],
        "maps": [collections.defaultdict(list, a=tensor + 4), collections.UserDict(a=tensor + 5)],
        "objects": [Frozen(tensor + 6, "name"), types.SimpleNamespace(tensor=tensor + 7)],
    }


def holds_its_numbers(batch, first):
    return all(bool((row == first + n).all()) for n, row in enumerate(batch))


@everywhere
def test_batches_of_any_nesting_arrive_on_the_device(options):
    def collate(samples):
        tensor = torch.stack(samples)
        return nest(tensor), Slotted(tensor), Holder(tensor, torch.tensor([4]))

    batches = list(DataLoader(Computed(image, 8), 4, collate_fn=collate, device="meta", **options))
    assert len(batches) == 2
    for nested, slotted, holder in batches:
        (pair, named, queue), maps, objects = nested.values()
        tensors = [pair[0], named.left, queue[0], *(each["a"] for each in maps), holder.data]
        tensors += [each.tensor for each in (*objects, slotted)]
        assert {(t.device.type, t.shape) for t in tensors} == {("meta", (4, *image(0).shape))}
        assert (pair[1], named.right, objects[0].name) == ("text", None, "name")
        assert [type(each) for each in maps] == [collections.defaultdict, collections.UserDict]
        assert holder.lengths.tolist() == [4]


@pytest.mark.parametrize("kind", [dict, collections.UserDict, Fields])
def test_the_datasets_own_samples_stay_where_they_are(kind):
    samples = [kind(tensor=torch.ones(2))]
    (batch,) = DataLoader(samples, None, collate_fn=lambda sample: sample, device="meta")
    assert type(batch) is kind and batch["tensor"].is_meta
    assert samples[0]["tensor"].is_cpu


def test_a_batch_that_refers_to_itself():
    def collate(samples):
        batch = {"tensor": torch.tensor(samples)}
        batch["self"] = batch
        return batch

    assert next(iter(DataLoader(Computed(), collate_fn=collate, device="meta")))["tensor"].is_meta


@everywhere
def test_the_cpu_is_a_device_too(options):
    dataset = Computed(labelled_image, 10)
    got = list(DataLoader(dataset, 4, device="cpu", **options))
    assert_same(got, list(torch.utils.data.DataLoader(dataset, 4)))


def test_a_stream_arrives_on_the_device():
    loader = DataLoader(Stream(image, 10), 4, num_workers=2, device=torch.device("meta"))
    assert [(len(batch), batch.is_meta) for batch in loader] == [(4, True)] * 2 + [(1, True)] * 2


@everywhere
def test_batch_transform_runs_after_the_copy_on_the_loops_thread(options):
    def transform(batch):
        return batch.device.type, len(batch), threading.current_thread()

    loader = DataLoader(Computed(size=6), 4, device="meta", batch_transform=transform, **options)
    assert list(loader) == [("meta", size, threading.current_thread()) for size in (4, 2)]


def test_stop_iteration_in_batch_transform_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="batch_transform"):
        list(DataLoader(Computed(), batch_transform=raiser(StopIteration)))


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "gpu", 1.5])
def test_an_unavailable_device_is_refused_at_construction(device):
    with pytest.raises(ValueError) as caught:
        DataLoader(Computed(), device=device)
    assert_mentions(caught.value, f"device={device!r}", "None")


class SlowCopy(staging.Stage):
    """Copies batches of images, and waits with one of them until it is told to go on."""

    def __init__(self):
        self.begun, self.held, self.broken = [], None, None
        self.go_on = threading.Event()

    def prepare(self, batch, memory):
        first = int(batch[0, 0, 0, 0])
        self.begun.append(first)
        if first == self.broken:
            raise torch.OutOfMemoryError("the device is full")
        if first == self.held:
            assert self.go_on.wait(20)
        return batch.clone(), threading.current_thread()

    def hand_over(self, prepared):
        return *prepared, threading.current_thread()


@pytest.fixture
def stage(monkeypatch):
    stage = SlowCopy()
    monkeypatch.setattr(staging, "stage_for", lambda *args, **kwargs: stage)
    yield stage
    stage.go_on.set()


@in_workers
def test_the_next_batch_is_copied_during_the_step_and_its_buffer_is_left_alone(options, stage):
    stage.held = 4
    iterator = iter(DataLoader(Computed(image, 64), 4, device="meta", **options))
    wait_until_idle(worker_pids(iterator))
    batches = [next(iterator)]
    assert eventually(lambda: 4 in stage.begun, within=5)
    wait_until_idle(worker_pids(iterator))
    stage.go_on.set()
    batches += iterator
    assert sorted(stage.begun) == list(range(0, 64, 4))
    for first, (batch, copier, taker) in zip(range(0, 64, 4), batches, strict=True):
        assert holds_its_numbers(batch, first)
        assert copier is not taker is threading.current_thread()


@in_workers
def test_a_copy_that_outlasts_its_epoch_keeps_its_buffer(options, stage):
    def prepare(batch, memory):
        if int(batch[0, 0, 0, 0]) == 4 and not copies:
            copies.append(batch.clone())
            assert stage.go_on.wait(20)
            copies.append(batch.clone())
        return (batch.clone(),)

    copies, stage.prepare, keys = [], prepare, list(range(32))
    options = {"sampler": keys, "persistent_workers": True, "device": "meta", **options}
    with DataLoader(Computed(image, 132), 4, **options) as loader:
        iterator = iter(loader)
        wait_until_idle(worker_pids(iterator))
        next(iterator)
        assert eventually(lambda: copies, within=5)
        keys[:] = range(100, 132)
        iterator = iter(loader)
        wait_until_idle(worker_pids(iterator))
        stage.go_on.set()
        assert values(batch[:, 0, 0, 0] for batch, _ in iterator) == keys
    assert holds_its_numbers(copies[1], 4)


@everywhere
def test_errors_of_samples_and_of_copies_come_at_their_turn(options, stage):
    stage.broken = 8
    dataset = faulty(raiser(KeyError), [5], 16, image)
    iterator = iter(DataLoader(dataset, 4, device="meta", **options))
    assert holds_its_numbers(next(iterator)[0], 0)
    for error in (KeyError, torch.OutOfMemoryError):
        with pytest.raises(error):
            next(iterator)
    assert holds_its_numbers(next(iterator)[0], 12)


class FakeCuda:
    """A device whose copies read their source only when their stream is synchronised."""

    def __init__(self, monkeypatch):
        self.registered, self.registrations, self.can_register = {}, 0, True
        self.pending, self.recorded, self.bounced = [], [], []
        self.current = threading.local()
        cuda = {
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "device": lambda device: contextlib.nullcontext(),
            "stream": self.use,
            "current_stream": lambda device: "the loop's stream",
            "cudart": lambda: self,
        }
        tensor = {
            "to": lambda tensor, device, non_blocking=False: self.copy(tensor, non_blocking),
            "is_pinned": lambda tensor: self.is_pinned(tensor),
            "pin_memory": lambda tensor: self.pin(tensor),
            "is_cuda": property(lambda tensor: hasattr(tensor, "on_device")),
            "record_stream": lambda tensor, stream: self.recorded.append(stream),
        }
        for owner, fakes in ((torch.cuda, cuda), (torch.Tensor, tensor)):
            for name, fake in fakes.items():
                monkeypatch.setattr(owner, name, fake)
        monkeypatch.setattr(staging, "_side_stream", lambda index: self)
        monkeypatch.setattr(torch, "ones", lambda *args, **kwargs: None)

    @contextlib.contextmanager
    def use(self, stream):
        self.current.stream = stream
        yield
        self.current.stream = None

    def cudaHostRegister(self, address, size, flags):
        assert address not in self.registered
        self.registrations += 1
        if self.can_register:
            self.registered[address] = size
        return 0 if self.can_register else 1

    def cudaHostUnregister(self, address):
        del self.registered[address]

    def is_pinned(self, tensor):
        start, spans = tensor.data_ptr(), list(self.registered.items())
        inside = any(low <= start <= low + size - tensor.nbytes for low, size in spans)
        return inside or hasattr(tensor, "pinned")

    def pin(self, tensor):
        self.bounced.append(tensor.dim())
        pinned = tensor.clone()
        pinned.pinned = True
        return pinned

    def copy(self, source, non_blocking):
        assert non_blocking and self.current.stream is self and self.is_pinned(source)
        target = torch.full_like(source, -1)
        target.on_device = True
        self.pending.append((target, source))
        return target

    def synchronize(self):
        while self.pending:
            torch.Tensor.copy_(*self.pending.pop())


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def check_epoch(loader):
    for number, (images, labels) in enumerate(loader):
        assert images.is_cuda and labels.is_cuda
        assert holds_its_numbers(images, 4 * number) and holds_its_numbers(labels, 4 * number)
    assert number + 1 == len(loader)


@everywhere
def test_cuda_copies_are_pinned_on_a_side_stream_and_done_before_the_step(options, cuda):
    with DataLoader(Computed(labelled_image, 160), 4, device="cuda", **options) as loader:
        check_epoch(loader)
    assert cuda.recorded == ["the loop's stream"] * 80
    if options["num_workers"]:
        assert set(cuda.bounced) == {1}, "only the labels need a pinned copy"
        assert 0 < cuda.registrations < 40, "a buffer is registered once"
    assert eventually(lambda: not cuda.registered, within=3)


def test_what_record_stream_cannot_guard_moves_on_the_loops_stream(cuda):
    class Opaque:
        def to(self, device):
            return getattr(cuda.current, "stream", None) or "moved by the loop"

    stage = staging.CudaCopy(torch.device("cuda"))
    assert stage.hand_over(stage.prepare([Opaque()], None)) == ["moved by the loop"]


def test_buffers_that_cannot_be_registered_go_through_pinned_copies(cuda):
    cuda.can_register = False
    check_epoch(DataLoader(Computed(labelled_image, 40), 4, num_workers=2, device="cuda:0"))
    assert cuda.registrations == 1


def test_a_copy_that_fails_midway_is_waited_for(cuda):
    unmovable = type("Unmovable", (), {"to": raiser(torch.OutOfMemoryError)})()
    unmovable.pixels = image(1)
    with pytest.raises(torch.OutOfMemoryError):
        staging.CudaCopy(torch.device("cuda")).prepare([image(0), unmovable], None)
    assert cuda.bounced and not cuda.pending


def train_on_a_gpu(options):
    dataset = Computed(labelled_image, 512)
    with DataLoader(dataset, 4, device="cuda", **options) as loader:
        for _ in range(2):
            sums = []
            for number, (images, labels) in enumerate(loader):
                assert images.is_cuda and labels.is_cuda
                if number % 8 == 0:
                    torch.cuda._sleep(10**7)  # the step reads its batch long after the loop has
                sums.append((images - labels.view(-1, 1, 1, 1)).abs().sum() + labels[0])
            assert torch.stack(sums).tolist() == list(range(0, 512, 4))
        next(iter(loader))
    loader = DataLoader(dataset, 4, device="cuda", batch_transform=lambda b: b[0] * 2, **options)
    return next(iter(loader))[:, 0, 0, 0].tolist()


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@everywhere
def test_a_real_gpu_gets_every_batch_intact(options):
    # Elsewhere, since the forks of later tests could not use CUDA once it has started here.
    assert isolated(train_on_a_gpu, options) == [0, 2, 4, 6]
