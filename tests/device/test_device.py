"""device= and batch_transform, as far as they are the same for every device."""

import collections
import dataclasses
import threading
import types
from collections.abc import MutableMapping

import pytest
import torch

from stoker import DataLoader, StokerWarning
from stoker.engine import device_copy, staging
from tests.support.compare import assert_same, values
from tests.support.datasets import Computed, Stream, faulty, image, labelled_image, raiser
from tests.support.events import eventually
from tests.support.messages import assert_mentions
from tests.support.processes import die, wait_until_idle, worker_pids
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

    def prepare(self, incoming):
        batch = incoming.take()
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
    monkeypatch.setattr(device_copy, "stage_for", lambda *args, **kwargs: stage)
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
    def prepare(incoming):
        batch = incoming.take()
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


@in_workers
def test_a_batch_that_arrives_during_the_step_is_copied_at_once(options, stage):
    options = {**options, "num_workers": 1, "prefetch_factor": 1}
    for number, _ in enumerate(DataLoader(Computed(image, 24), 4, device="meta", **options), 1):
        assert number == 6 or eventually(lambda n=number: 4 * n in stage.begun, within=5)


@pytest.mark.parametrize("fault", [die, raiser(KeyError)])
def test_a_fault_during_the_step_is_left_to_the_loop(fault, stage, flag):
    dataset = faulty(lambda: flag.claim() and fault(), [5], 16, image)
    options = {"num_workers": 1, "prefetch_factor": 1, "on_error": "skip", "device": "meta"}
    iterator = iter(DataLoader(dataset, 4, **options))
    next(iterator)
    flag.wait()
    assert eventually(lambda: iterator._source._left_for_loop is not None, within=5)
    with pytest.warns(StokerWarning):
        assert [int(batch[0, 0, 0, 0]) for batch, *_ in iterator] == [4, 8, 12]


def test_a_wait_for_a_batch_does_not_hold_up_the_interpreters_exit():
    stager, looked = staging.Stager(staging.Stage()), threading.Event()
    stager.watch([], lambda ready: looked.set() or True)
    assert looked.wait(5)
    stager._thread.shutdown()  # as at exit, before anything closes the loader
    stager.close()
