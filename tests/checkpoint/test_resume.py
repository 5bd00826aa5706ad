"""A loader that is given a checkpoint goes on as the run that never stopped."""

import itertools
import warnings

import pytest
import torch
from torch.utils import data

import stoker
from stoker.system.throttle import cost_clock
from tests.support import resuming
from tests.support.resuming import Drawing, as_lists, check_every_checkpoint, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*same random draws in every worker")

PLACES = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(resuming.get_seed()),
    },
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 22, 22)},
    "torch's distributed": lambda: {"sampler": data.DistributedSampler(range(22), 1, 0)},
    "stoker's distributed": lambda: {"sampler": stoker.DistributedSampler(range(22), 2, 1)},
    "lazy": lambda: {"sampler": resuming.DrawsAsItGoes()},
    "eager": lambda: {"sampler": resuming.ShufflesAtOnce()},
    "stateful iterator": lambda: {"sampler": resuming.WithCursor()},
    "first draws": lambda: {"sampler": resuming.SavesItsFirstDraws()},
    "in place": lambda: {"sampler": resuming.ShufflesInPlace()},
    "stateful": lambda: {"sampler": resuming.KeepsItsPlace()},
}
STATEFUL = [resuming.ResetsAtItsEnd, resuming.StartsWhereTold, resuming.HasStatefulIterator]


def loader_of(dataset, batch_size=4, **options):
    return stoker.DataLoader(dataset, batch_size, collate_fn=as_lists, **options)


def indices(batches):
    return [sample[0] for batch in batches for sample in batch]


def state_after(loader, batches):
    with loader:
        iterator = iter(loader)
        head = [next(iterator) for _ in range(batches)]
        return head, stored(loader.state_dict())


@pytest.mark.parametrize(
    ("place", "sampler"),
    [
        *(("no workers", sampler) for sampler in SAMPLERS),
        *(("workers", sampler) for sampler in ("shuffle", "lazy", "stateful")),
        *(("persistent", sampler) for sampler in ("generator", "stoker's distributed")),
    ],
)
def test_samplers(place, sampler):
    def make():
        return loader_of(Drawing(), **PLACES[place], **SAMPLERS[sampler]())

    check_every_checkpoint(
        make, every=1 if place == "no workers" else 5, epochs=2 if place == "workers" else 3
    )


@pytest.mark.parametrize("place", PLACES)
def test_the_sample_schedule(place):
    def make():
        return loader_of(Drawing(), shuffle=True, schedule="sample", **PLACES[place])

    check_every_checkpoint(make, every=4, epochs=2)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 5, "drop_last": True}])
@pytest.mark.parametrize("sampler", ["generator", "stateful", "stoker's distributed"])
def test_other_batching(sampler, options):
    check_every_checkpoint(lambda: loader_of(Drawing(), **options, **SAMPLERS[sampler]()))


@pytest.mark.parametrize(
    ("place", "kind"),
    [*itertools.product(["no workers", "persistent"], STATEFUL), ("workers", STATEFUL[0])],
)
def test_streams_with_a_state(place, kind):
    check_every_checkpoint(
        lambda: loader_of(kind(), **PLACES[place]),
        every=4 if PLACES[place] else 1,
        epochs=2 if place == "workers" else 3,
    )


@pytest.mark.parametrize("kind", STATEFUL)
@pytest.mark.parametrize(("length", "drop_last"), [(12, False), (14, True)])
def test_streams_that_end_with_a_full_batch(kind, length, drop_last):
    check_every_checkpoint(lambda: loader_of(kind(length), drop_last=drop_last))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [resuming.StreamOfItsFirstDraws, resuming.ShufflesByAGlobal])
def test_streams_that_shuffle_as_they_start(kind, workers):
    check_every_checkpoint(lambda: loader_of(kind(), num_workers=workers), epochs=2, every=4)


class KnowsItsEpoch(resuming.StartsWhereTold):
    epoch = 0

    def make(self, record):
        return [record, self.epoch]

    def state_dict(self):
        return {**super().state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.epoch = state["epoch"]


def test_an_epoch_that_the_script_sets_after_loading_holds():
    first, second = loader_of(KnowsItsEpoch()), loader_of(KnowsItsEpoch())
    list(first)
    second.load_state_dict(first.state_dict())
    second.dataset.epoch = 1
    assert [sample for batch in second for sample in batch] == [[n, 1] for n in range(23)]


class FailsAtNine(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 9:
            raise OSError("for now")
        return [index]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_raised_is_tried_again_unless_the_loop_went_on(workers):
    with loader_of(FailsAtNine(), num_workers=workers) as loader:
        iterator = iter(loader)
        with pytest.raises(OSError, match="for now"):
            list(iterator)
        stopped = loader.state_dict()
        next(iterator)
        went_on = loader.state_dict()
    for state, first in ((stopped, 8), (went_on, 16)):
        loader = loader_of(Journalled(None), num_workers=workers)
        loader.load_state_dict(state)
        assert indices(loader) == list(range(first, 40))


def test_the_state_is_of_the_iterator_that_was_used_last():
    loader = loader_of(range(20))
    iterator = iter(loader)
    next(iterator), list(loader), next(iterator)
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (0, 2)


def test_draws_between_loading_and_iterating_change_nothing():
    first, second = loader_of(range(20), shuffle=True), loader_of(range(20), shuffle=True)
    state, order = first.state_dict(), list(first)
    second.load_state_dict(state)
    torch.nn.Linear(2, 2)
    assert list(second) == order


def test_another_split_is_warned_of():
    state = loader_of(data.Subset(range(9), [0, 1])).state_dict()
    with pytest.warns(stoker.StokerWarning, match="random_split"):
        loader_of(data.Subset(range(9), [0, 2])).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_built_per_worker(workers):
    dataset = stoker.PerWorker(resuming.StartsWhereTold)
    head, state = state_after(loader_of(dataset, num_workers=workers), 3)
    loader = loader_of(stoker.PerWorker(resuming.StartsWhereTold), num_workers=workers)
    loader.load_state_dict(state)
    assert sorted(indices([*head, *loader])) == list(range(23))


@pytest.mark.parametrize("place", PLACES)
def test_a_stream_without_a_state_is_fast_forwarded(place):
    def make():
        return loader_of(resuming.Stream(), **PLACES[place])

    _, state = state_after(make(), 2)
    with pytest.warns(stoker.StokerWarning, match="fast-forwarded: its first 8 samples"):
        make().load_state_dict(state)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The iterable dataset has no state_dict")
        check_every_checkpoint(make, every=4, epochs=2)


class Journalled(data.Dataset):
    def __init__(self, journal):
        self.journal = journal

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.journal is not None:
            self.journal.add(index)
        return [index]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["map", "stream"])
def test_skipped_samples_are_not_loaded_again(kind, workers, journal):
    def make(journal):
        if kind == "map":
            return loader_of(Journalled(journal), shuffle=True, num_workers=workers)
        dataset = resuming.StartsWhereTold(40)
        dataset.read = journal
        return loader_of(dataset, num_workers=workers)

    head, state = state_after(make(None), 5)
    loader = make(journal)
    loader.load_state_dict(state)
    rest = indices(loader)
    assert sorted(indices(head) + rest) == list(range(40))
    assert sorted(journal.entries()) == sorted(rest)


@pytest.mark.parametrize("workers", [0, 3, "auto"])
def test_the_worker_count_may_change_under_the_sample_schedule(workers):
    def make(workers):
        return loader_of(Drawing(), shuffle=True, schedule="sample", num_workers=workers)

    resuming.seed_everything(0)
    states = []
    whole = resuming.train(make(2), 2, states=states)
    loader = make(workers)
    loader.load_state_dict(states[4][2])
    assert resuming.train(loader, 2) == whole[3:]


def test_another_worker_count_under_the_batch_schedule_is_warned_of():
    head, state = state_after(loader_of(Drawing(), shuffle=True, num_workers=2), 3)
    loader = loader_of(Drawing(), shuffle=True, num_workers=1)
    with pytest.warns(stoker.StokerWarning, match="num_workers=2.*other random draws"):
        loader.load_state_dict(state)
    samples = [sample for batch in (*head, *loader) for sample in batch]
    assert sorted(sample[0] for sample in samples) == list(range(22))
    assert len({sample[1] for sample in samples}) == 22


class WaitsAtZero(data.Dataset):
    def __init__(self, flag):
        self.flag = flag

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 0:
            self.flag.wait()
        return [index]


def test_batches_delivered_out_of_order_are_not_repeated(flag):
    options = {"num_workers": 2, "in_order": False}
    head, state = state_after(loader_of(WaitsAtZero(flag), **options), 2)
    assert 0 not in indices(head)
    flag.set()
    loader = loader_of(WaitsAtZero(flag), **options)
    loader.load_state_dict(state)
    assert sorted(indices([*head, *loader])) == list(range(24))


def test_fresh_interpreters_go_on_too():
    def make(context):
        return loader_of(resuming.StartsWhereTold(), num_workers=1, multiprocessing_context=context)

    torch.manual_seed(0)
    whole = list(make(None))
    torch.manual_seed(0)
    _, state = state_after(make(None), 2)
    loader = make("forkserver")
    loader.load_state_dict(state)
    assert list(loader) == whole[2:]


@pytest.mark.parametrize("place", PLACES)
def test_a_resumed_run_can_be_resumed(place):
    def make():
        return loader_of(Drawing(), shuffle=True, **PLACES[place])

    resuming.seed_everything(0)
    with make() as loader:
        whole = [*loader, *loader]
    resuming.seed_everything(0)
    seen, state = state_after(make(), 1)
    for batches in (0, 2, 3, 0, 2, 4):
        loader = make()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        more, state = state_after(loader, batches)
        seen += more
    assert seen == whole


def test_a_running_loader_can_go_back():
    with loader_of(Drawing(), shuffle=True, num_workers=2, persistent_workers=True) as loader:
        iterator = iter(loader)
        next(iterator)
        state = loader.state_dict()
        rest = [*iterator, *loader]
        loader.load_state_dict(state)
        assert [*loader, *loader] == rest


def test_the_state_names_the_next_batch():
    loader = loader_of(Drawing())
    shown = [(loader.state_dict()["epoch"], loader.state_dict()["batches"]) for _ in loader]
    assert shown == [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 0)]


def test_a_loader_with_its_own_generator_leaves_the_global_ones():
    def make():
        return loader_of(Drawing(), shuffle=True, generator=torch.Generator(), schedule="sample")

    _, state = state_after(make(), 2)
    torch.manual_seed(5)
    before, loader = torch.get_rng_state(), make()
    loader.load_state_dict(state)
    assert len(list(loader)) == 4
    assert torch.equal(torch.get_rng_state(), before)


def test_a_second_loader_does_not_turn_the_global_generators_back():
    _, state = state_after(loader_of(range(9), shuffle=True), 1)
    second = loader_of(range(9), shuffle=True)
    second.load_state_dict(state)
    list(loader_of(range(9), shuffle=True))
    before = torch.get_rng_state()
    iter(second)
    assert torch.equal(torch.get_rng_state(), before)


class Unrepeatable(data.Sampler):
    def __init__(self, shift):
        self.shift = shift

    def __iter__(self):
        return ((index + self.shift) % 22 for index in range(22))


def test_a_sampler_that_gives_another_order_is_warned_of():
    _, state = state_after(loader_of(Drawing(), sampler=Unrepeatable(0)), 2)
    loader = loader_of(Drawing(), sampler=Unrepeatable(5))
    loader.load_state_dict(state)
    with pytest.warns(stoker.StokerWarning, match="does not give the order"):
        iter(loader)


class FailsToSave(resuming.StartsWhereTold):
    def state_dict(self):
        raise NotImplementedError("not yet")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failing_state_dict_matters_only_to_checkpoints(workers):
    assert indices(loader_of(FailsToSave(), num_workers=workers)) == list(range(23))
    with pytest.warns(stoker.StokerWarning, match="NotImplementedError: not yet"):
        head, state = state_after(loader_of(FailsToSave(), num_workers=workers), 2)
    loader = loader_of(FailsToSave(), num_workers=workers)
    with pytest.warns(stoker.StokerWarning, match="fast-forwarded"):
        loader.load_state_dict(state)
    assert indices([*head, *loader]) == list(range(23))


class SlowToSave(resuming.StartsWhereTold):
    saves = 0

    def state_dict(self):
        self.saves += 1
        return {**super().state_dict(), "spent": sum(range(300_000))}


def test_the_clock_for_costs_sees_every_task_of_a_millisecond():
    for _ in range(20):
        began = cost_clock()
        sum(range(50_000))
        assert cost_clock() > began


def test_a_slow_state_dict_is_called_less_often():
    dataset = SlowToSave(400)
    head, state = state_after(loader_of(dataset), 90)
    assert dataset.saves < 45
    loader = loader_of(SlowToSave(400))
    loader.load_state_dict(state)
    assert indices([*head, *loader]) == list(range(400))
    whole = loader.state_dict()
    loader = loader_of(SlowToSave(400))
    loader.load_state_dict(whole)
    assert indices(loader) == list(range(400))
