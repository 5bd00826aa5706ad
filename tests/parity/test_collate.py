"""The default collate and pinning follow torch's rules, odd corners included."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from stoker import DataLoader
from tests.support.compare import assert_like_torch, assert_scenario_like_torch
from tests.support.datasets import IMAGE, Computed, image
from tests.support.processes import linux_only, run_script
from tests.support.samples import Pair

any_workers = pytest.mark.parametrize("workers", [0, 1])


class Tagged(torch.Tensor):
    pass


class Row(list):
    pass


@dataclasses.dataclass
class Box:
    content: object


def large(dtype=torch.float32, shape=IMAGE):
    return torch.full(shape, 2.5).to(dtype)


BATCHES = {
    "python numbers": lambda: [(1, 1.5, True), (2, 2.5, False)],
    "int then float": lambda: [1, 2.5],
    "float then int": lambda: [1.5, 2],
    "bool then int": lambda: [True, 2],
    "huge int": lambda: [1, 2**70],
    "numpy scalars": lambda: [(np.float16(1), np.uint8(2), np.True_)] * 2,
    "strings": lambda: ["a", "b"],
    "strings as fields": lambda: [("a", {"k": b"x"}), ("b", {"k": b"y"})],
    "string arrays": lambda: [np.array(["a"])] * 2,
    "object arrays": lambda: [np.array([None])] * 2,
    "big-endian arrays": lambda: [np.ones(IMAGE, ">f4")] * 2,
    "reversed arrays": lambda: [np.ones(IMAGE)[::-1]] * 2,
    "array then tensor": lambda: [large().numpy(), large()],
    "tensor then array": lambda: [large(), large().numpy()],
    "tensor then number": lambda: [torch.tensor(1.0), 2.0],
    "float32 then float64": lambda: [large(), large(torch.float64)],
    "small float32 then float64": lambda: [torch.ones(2), torch.ones(2).double()],
    "uint8 then float": lambda: [large(torch.uint8), large()],
    "float then uint8": lambda: [large(), large(torch.uint8)],
    "broadcastable": lambda: [large(), large(shape=(1, 160, 160))],
    "same size, other shape": lambda: [large(), large(shape=(160, 160, 3))],
    "small and unequal": lambda: [torch.ones(2), torch.ones(1)],
    "requires grad": lambda: [large().requires_grad_(), large()],
    "later one requires grad": lambda: [large(), large().requires_grad_()],
    "conjugated": lambda: [(large() * 1j).conj(), large() * 1j],
    "expanded": lambda: [torch.arange(160.0).expand(IMAGE)] * 2,
    "subclass": lambda: [large().as_subclass(Tagged)] * 2,
    "later one a subclass": lambda: [large(), large().as_subclass(Tagged)],
    "sparse": lambda: [torch.eye(2).to_sparse()] * 2,
    "nested": lambda: [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])] * 2,
    "keys in another order": lambda: [{"a": large(), "b": -large()}, {"b": large(), "a": -large()}],
    "extra key": lambda: [{"a": large()}, {"a": large(), "b": 2}],
    "missing key": lambda: [{"a": large(), "b": 2}, {"a": large()}],
    "default dict": lambda: [collections.defaultdict(list, a=large())] * 2,
    "user dict": lambda: [collections.UserDict(a=large())] * 2,
    "named tuple": lambda: [Pair(large(), (1, 2))] * 2,
    "list subclass": lambda: [Row([large(), 2])] * 2,
    "range": lambda: [range(2), range(2, 4)],
    "tuple then list": lambda: [(large(), 1), [large(), 2]],
    "unequal lengths": lambda: [[large(), 1], [large()]],
    "empty containers": lambda: [({}, [], ())] * 2,
    "none": lambda: [(large(), None)] * 2,
    "later one none": lambda: [large(), None],
    "dataclass": lambda: [Box(1)] * 2,
}


@any_workers
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", BATCHES)
@linux_only  # a pickle of the dataset loses negative strides and the conjugate bit
def test_default_collate_gives_the_same_batch_or_the_same_error(name, workers):
    def scenario(cls):
        iterator = iter(cls(BATCHES[name](), 2, num_workers=workers))
        try:
            outcome = next(iterator)
        except Exception as error:
            outcome = type(error)
        return outcome, list(iterator)

    assert_scenario_like_torch(scenario)


def test_a_read_only_mapping_keeps_its_type():
    assert_like_torch([types.MappingProxyType({"a": 1})] * 2, batch_size=2)


@any_workers
def test_default_convert(workers):
    sample = (np.ones(IMAGE), np.int8(1), {"k": (1, "a")}, Pair(np.ones(1), None), np.array(["a"]))
    assert_like_torch([sample, Box(np.ones(2))], [None], batch_size=None, num_workers=workers)


@linux_only
@any_workers
@pytest.mark.parametrize("kind", [Box, torch.Tensor, np.ndarray, int])
def test_rules_that_the_user_adds_or_replaces(kind, workers, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, **_: f"{len(batch)} of mine")
    rules = dict(default_collate_fn_map)
    sample = large(), large().numpy(), 3, Box(1) if kind is Box else 0.5
    assert_like_torch([sample] * 3, [None], batch_size=2, num_workers=workers)
    assert default_collate_fn_map == rules


def collate_and_edit(batch):
    result = default_collate(batch)
    result[0] += 1
    return result, result[:, 1], default_collate([batch[0], batch[1].double()])


@any_workers
def test_a_custom_collate_that_builds_on_the_default(workers):
    dataset = Computed(image, 8)
    assert_like_torch(dataset, batch_size=2, num_workers=workers, collate_fn=collate_and_edit)


without_accelerator = pytest.mark.skipif(torch.cuda.is_available(), reason="has an accelerator")


@any_workers
@without_accelerator
def test_pinning_without_an_accelerator_warns_and_carries_on(workers):
    with pytest.warns(UserWarning, match="pin_memory"):
        batches = list(DataLoader(Computed(image, 4), 2, num_workers=workers, pin_memory=True))
    assert [batch.is_pinned() for batch in batches] == [False, False]


@without_accelerator
def test_pin_memory_device_is_ignored_with_a_warning():
    with pytest.warns(UserWarning) as caught:
        list(DataLoader(Computed(), pin_memory=True, pin_memory_device="cuda"))
    assert any("pin_memory_device" in str(warning.message) for warning in caught)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pinning_follows_the_rules_of_torch(tmp_path):
    stdout, _ = run_script(
        tmp_path,
        """
        import os, types, torch
        from stoker import DataLoader

        class Custom:
            def pin_memory(self):
                return os.getpid()

        def collate(batch):
            images = torch.stack(batch)
            return images, {"k": [images[0, :1]]}, "a", Custom(), types.SimpleNamespace(x=images)

        images = [torch.full((500_000,), float(n)) for n in range(64)]
        for workers in (0, 2):
            copies = []
            for batch in DataLoader(
                images, 2, num_workers=workers, collate_fn=collate, pin_memory=True
            ):
                assert type(batch) is tuple and batch[2:4] == ("a", os.getpid())
                assert batch[0].is_pinned() and batch[1]["k"][0].is_pinned()
                assert not batch[4].x.is_pinned()
                copies.append(batch[0].cuda(non_blocking=True))
            print(torch.equal(torch.cat(copies).cpu(), torch.stack(images)))
        """,
    )
    assert stdout.split() == ["True", "True"]
