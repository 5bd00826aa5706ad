"""What a checkpoint is made of, and those that must be refused."""

import collections
import dataclasses
import enum
import json
import pathlib
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.checkpoint import format_v1, json_codec
from tests.support import resuming
from tests.support.resuming import as_lists

SAVED = pathlib.Path(__file__).parent / "saved"
Pair = collections.namedtuple("Pair", "left right")


class Split(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass(frozen=True)
class Place:
    shard: int
    offsets: list


class Opaque:
    pass


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return [index, torch.rand(()).item(), random.random()]


LOADERS = {
    "map": lambda: stoker.DataLoader(Noisy(), 4, True, num_workers=2, collate_fn=as_lists),
    "sample": lambda: stoker.DataLoader(
        Noisy(), 4, sampler=resuming.KeepsItsPlace(), schedule="sample", collate_fn=as_lists
    ),
    "ranks": lambda: stoker.DataLoader(
        Noisy(), 4, sampler=stoker.DistributedSampler(Noisy(), 2, 1), collate_fn=as_lists
    ),
    "stream": lambda: stoker.DataLoader(
        resuming.ResetsAtItsEnd(), 4, num_workers=2, persistent_workers=True, collate_fn=as_lists
    ),
}


def save_examples():
    """Run once for each new format version. The files of earlier ones stay as they are."""
    examples = {}
    for name, make in LOADERS.items():
        resuming.seed_everything(0)
        with make() as loader:
            list(loader)
            iterator = iter(loader)
            next(iterator), next(iterator)
            examples[name] = {"state": loader.state_dict(), "rest": [*iterator, *loader]}
    torch.save(examples, SAVED / f"version-{format_v1.VERSION}.pt")


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("version", range(1, format_v1.VERSION + 1))
def test_every_version_still_loads(version, name):
    example = torch.load(SAVED / f"version-{version}.pt", weights_only=True)[name]
    assert example["state"]["version"] == version
    with LOADERS[name]() as loader:
        loader.load_state_dict(example["state"])
        assert [*loader, *loader] == example["rest"]


def through_json(value):
    encoder = json_codec.Encoder()
    text = json.dumps(encoder.encode(value))
    assert encoder.objects == []
    return json_codec.decode(json.loads(text), [])


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**200, -0.5, float("inf"), "é\ud800", b"", b"\xff", bytearray(b"a")],
        {(1, 2): {3}, "tuple": frozenset({()}), None: range(1, 9, 2), 0: slice(None, 3)},
        collections.OrderedDict(b=1, a=[[]]),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.deque([1, (2,)], maxlen=5),
        [np.int64(3), np.float32(0.5), np.bool_(True), np.str_("é"), np.arange(6).reshape(2, 3).T],
        [np.empty((0, 2)), np.array(3), np.array(["a", "bc"])],
        [torch.arange(6).view(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 2)],
        [Pair(1, [2]), Split.TRAIN, Place(1, [2]), pathlib.Path("a/b")],
    ],
)
def test_values_keep_their_types(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), lambda own: own.random()),
        (np.random.RandomState(1), lambda own: own.normal()),
        (np.random.Generator(np.random.Philox(1)), lambda own: own.random()),
        (np.random.SFC64(1), lambda own: own.random_raw()),
        (torch.Generator(), lambda own: torch.rand((), generator=own)),
    ],
)
def test_generators_go_on(generator, draw):
    draw(generator)
    twin = through_json(generator)
    assert draw(twin) == draw(generator)


def test_other_objects_stay_as_they_are():
    encoder, opaque = json_codec.Encoder(), Opaque()
    assert json_codec.decode(encoder.encode([opaque]), encoder.objects) == [opaque]


def test_a_class_is_not_imported_or_called():
    for tag in ("dataclass", "namedtuple", "enum"):
        with pytest.raises(ValueError, match="has not imported"):
            json_codec.decode(
                {tag: ["os", "system", *([[], []] if tag == "dataclass" else [[]])]}, []
            )


def loader_of(dataset=range(20), batch_size=4, shuffle=True, **options):
    generator = torch.Generator().manual_seed(1)
    return stoker.DataLoader(
        dataset, batch_size, shuffle, generator=generator, collate_fn=as_lists, **options
    )


def state_within(loader):
    next(iter(loader))
    return loader.state_dict()


STATE = state_within(loader_of())
FRESH = list(loader_of())


def refuse(state, match, **options):
    loader, before = loader_of(**options), torch.get_rng_state()
    with pytest.raises(ValueError, match=match):
        loader.load_state_dict(state)
    assert torch.equal(torch.get_rng_state(), before)
    assert loader.state_dict() == loader_of(**options).state_dict()


@pytest.mark.parametrize("key", STATE)
def test_damage_to_any_entry_is_refused(key):
    refuse({name: value for name, value in STATE.items() if name != key}, "damaged.*lacks")
    for value in (None, "x", -1, torch.zeros(2)):
        refuse({**STATE, key: value}, "damaged")


def test_states_that_do_not_fit_are_refused():
    refuse({**STATE, "version": 2}, "version 2, from a newer stoker")
    refuse([STATE], "takes the dict")
    refuse({}, "not from a stoker.DataLoader")
    refuse(STATE, "length 20, but this loader has one of length 21", dataset=range(21))
    refuse(loader_of().state_dict(), "length 20", dataset=range(21))
    refuse(STATE, "batch_size 4, but this loader has 5", batch_size=5)
    refuse(STATE, "RandomSampler", shuffle=False)
    refuse(STATE, "map-style", dataset=resuming.Stream(), shuffle=False)
    stream = state_within(loader_of(resuming.StartsWhereTold(), shuffle=False))
    refuse(stream, "num_workers 0", dataset=resuming.Stream(), shuffle=False, num_workers=2)


def test_keys_that_frameworks_add_are_ignored():
    loader = loader_of()
    loader.load_state_dict({**json.loads(json.dumps(STATE)), "_iterator_finished": False})
    assert list(loader) == FRESH[1:]


def test_after_the_last_batch_the_dropped_ones_are_not_dealt_again():
    def make(batch_size):
        sampler = stoker.DistributedSampler(range(23))
        return loader_of(range(23), batch_size, None, sampler=sampler, drop_last=True)

    first, second = make(8), make(4)
    iterator = iter(first)
    next(iterator), next(iterator)
    second.load_state_dict(first.state_dict())
    assert (len(list(second)), second.sampler.epoch) == (5, 1)


def test_between_epochs_the_batch_size_may_change():
    first, second = loader_of(), loader_of(batch_size=10)
    list(first)
    second.load_state_dict(first.state_dict())
    assert np.concatenate(list(second)).tolist() == np.concatenate(list(first)).tolist()


@settings(max_examples=50, deadline=None, database=None, derandomize=True)
@given(st.integers(0, len(STATE["position"]) - 1), st.integers(0, 9), st.text(max_size=5))
def test_any_edit_is_refused(start, length, text):
    position = STATE["position"]
    edited = position[:start] + text + position[start + length :]
    if edited != position:
        refuse({**STATE, "position": edited}, "damaged")


JSON = st.recursive(
    st.none() | st.integers(-3, 9) | st.sampled_from(["", "a", "u1", "os", "torch"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(
            st.sampled_from([*json_codec._DECODERS, "dict", "tuple", "object"]), inner, max_size=1
        )
    ),
    max_leaves=8,
)


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(JSON)
def test_nonsense_with_a_right_checksum_is_refused(value):
    text = json.dumps(value)
    refuse({**STATE, "position": f"{format_v1._checksum(text)} {text}"}, "damaged")
