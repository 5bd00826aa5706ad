"""Workers that are not forks. Each start costs seconds, so each test checks several things."""

import multiprocessing
import os
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from stoker import DataLoader
from stoker.pool import launch
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import Computed, InWorkers, faulty, image, with_draws
from tests.support.messages import assert_mentions, last_line_of, warns_once
from tests.support.processes import die, linux_only, run_script


@pytest.mark.parametrize(
    ("context", "method", "portable"),
    [("spawn", "spawn", "1"), (multiprocessing.get_context("forkserver"), "forkserver", "")],
    ids=["spawn, portable", "forkserver"],
)
def test_same_batches_as_torch_even_after_a_death(context, method, portable, flag, monkeypatch):
    monkeypatch.setenv("STOKER_PORTABLE", portable)
    dataset = faulty(lambda: flag.claim() and die(), [5], 12, lambda n: (image(n), with_draws(n)))
    options = {"batch_size": 2, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(dataset, multiprocessing_context=context, **options)
    with warns_once("SIGKILL"):
        got = record_run(loader)
    assert loader.stats().start_method == method
    reference = torch.utils.data.DataLoader(dataset, multiprocessing_context="fork", **options)
    assert_same(got, record_run(reference))


def test_code_that_travels_by_value_keeps_its_file_and_line():
    def fail(_):
        raise KeyError

    with pytest.raises(KeyError) as caught:
        list(DataLoader(Computed(fail), num_workers=1, multiprocessing_context="forkserver"))
    assert_mentions(caught.value, last_line_of(fail))


def test_code_that_travels_by_value_draws_from_the_workers_own_generators():
    uniform, normal, generator = random.random, np.random.randn, torch.default_generator
    dataset = Computed(lambda _: (uniform(), normal(), torch.rand((), generator=generator)), 4)
    fresh = DataLoader(dataset, num_workers=2, multiprocessing_context="forkserver")
    forked = torch.utils.data.DataLoader(dataset, num_workers=2, multiprocessing_context="fork")
    assert_same(record_run(fresh), record_run(forked))


def test_a_conjugate_view_keeps_its_sign():
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    negated = conjugate.imag
    dataset = Computed(lambda index: (conjugate[index], negated[index]), 2)
    (batch,) = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="forkserver")
    assert [field.tolist() for field in batch] == [[1 - 2j, 3 + 4j], [-2, 4]]


class Sharing(Computed):
    def __init__(self, context, journal):
        super().__init__(size=8)
        self.tensor = torch.zeros(8).share_memory_()
        self.total = context.Value("i", 0)
        self.seen = context.SimpleQueue()
        self.journal = journal

    def __setstate__(self, state):
        vars(self).update(state)
        # Workers that were started one after the other would never get past this.
        self.journal.add(os.getpid())
        self.journal.wait_for(2)

    def __getitem__(self, index):
        self.tensor[index] = index
        with self.total.get_lock():
            self.total.value += index
        self.seen.put(index)
        return index

    def init(self, _):
        assert get_worker_info().dataset is self

    def collate(self, samples):
        assert get_worker_info().dataset is self
        return torch.tensor(samples)


def test_workers_start_side_by_side_from_one_payload_that_keeps_what_is_shared(journal):
    dataset = Sharing(multiprocessing.get_context("forkserver"), journal)
    hooks = {"worker_init_fn": dataset.init, "collate_fn": dataset.collate}
    loader = DataLoader(dataset, 2, num_workers=2, multiprocessing_context="forkserver", **hooks)
    assert values(loader) == list(range(8))
    assert dataset.tensor.tolist() == list(range(8))
    assert dataset.total.value == sum(range(8))
    assert sorted(dataset.seen.get() for _ in range(8)) == list(range(8))


class Scratch(Computed):
    """Reads its buffers back only when both workers have written to theirs."""

    def __init__(self, journal):
        super().__init__(size=2)
        self.journal, self.shared = journal, torch.zeros(2).share_memory_()
        self.buffers = [torch.zeros(3), torch.zeros(1 << 20), np.zeros((999, 999), order="F")]
        self.view, self.empty = self.buffers[1][5:], torch.zeros(0)

    def __getitem__(self, index):
        for buffer in self.buffers:
            buffer += index + 1
        self.shared[index] = 7
        self.journal.add(index)
        self.journal.wait_for(2)
        return torch.tensor([float(buffer.max()) for buffer in (*self.buffers, self.view)])


@linux_only
@pytest.mark.usefixtures("route", "quick_spawn")
@pytest.mark.parametrize("why", ["forks failed", "sample schedule"])
def test_a_buffer_stays_private_where_torch_would_not_share_it(why, journal):
    dataset = Scratch(journal)
    if why == "forks failed":
        loader = DataLoader(dataset, None, num_workers=2)
        loader._stoker_state.start_history.fork_problem = "deadlocked"
    else:
        options = {"schedule": "sample", "multiprocessing_context": "forkserver"}
        loader = DataLoader(dataset, None, num_workers=2, prefetch_factor=1, **options)
    assert [sample.tolist() for sample in loader] == [[1] * 4, [2] * 4]
    assert loader.stats().start_method != "fork"
    assert dataset.shared.tolist() == [7, 7]
    assert not any(buffer.any() for buffer in dataset.buffers)


def test_a_dataset_that_cannot_be_pickled_is_loaded_in_the_training_process(monkeypatch):
    monkeypatch.setenv("STOKER_PORTABLE", "1")
    dataset = Computed()
    dataset.guard = threading.Lock()
    with warns_once("guard", "PerWorker"):
        loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="spawn")
        assert values(loader) == values(loader) == list(range(16))
    assert (loader.stats().workers, loader.stats().start_method) == (0, "none")


UNGUARDED = """
import dataclasses
from torch.utils.data import get_worker_info
from stoker import DataLoader

print("started", flush=True)
FACTOR = 3

@dataclasses.dataclass
class Sample:
    value: int

class Refused(Exception):
    pass

class Numbers:
    def __init__(self):
        self.transform = lambda value: FACTOR * value

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 2:
            raise Refused
        return Sample(self.transform(index) + get_worker_info().id)

try:
    for sample in DataLoader(Numbers(), None, num_workers=1, multiprocessing_context="spawn"):
        print(type(sample) is Sample, sample.value)
except Refused:
    print("refused")
"""
AS_A_NOTEBOOK = f"""
import sys, types

sys.modules["__main__"] = notebook = types.ModuleType("__main__")
exec(compile({UNGUARDED!r}, "<cell>", "exec"), vars(notebook))
"""


@pytest.mark.parametrize("source", [UNGUARDED, AS_A_NOTEBOOK], ids=["script", "notebook"])
def test_code_without_a_guard_runs_once_and_its_classes_travel_both_ways(source, tmp_path):
    assert run_script(tmp_path, source) == ("started\nTrue 0\nTrue 3\nrefused\n", "")


def test_a_guarded_script_keeps_its_module_level_settings_and_default_start_method(tmp_path):
    output = run_script(
        tmp_path,
        """
        import multiprocessing
        import torch
        from stoker import DataLoader

        torch.set_default_dtype(torch.float64)

        class Ones:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return torch.ones(1)

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            loader = DataLoader(Ones(), num_workers=1)
            print(next(iter(loader)).dtype, loader.stats().start_method)
        """,
    )
    assert output == ("torch.float64 spawn\n", "")


@linux_only
def test_where_fork_is_not_the_default_it_serves_a_dataset_that_cannot_be_pickled(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(launch, "default_method", lambda context: "forkserver")
    monkeypatch.setattr(launch, "pythons_default", lambda: "forkserver")
    (tmp_path / "numbers").write_bytes(bytes(range(16)))
    with open(tmp_path / "numbers", "rb", buffering=0) as file:

        def read(index):
            file.seek(index)
            return file.read(1)[0]

        loader = DataLoader(InWorkers(Computed(read)), 2, num_workers=2)
        assert values(loader) == values(loader) == list(range(16))
    assert loader.stats().start_method == "fork"
    assert "pickled" in loader.stats().start_reason


@pytest.mark.skipif(sys.version_info < (3, 13, 1), reason="this fork server ignores sys.path")
def test_the_fork_server_imports_the_libraries_of_a_script_but_not_the_script(tmp_path):
    output = run_script(
        tmp_path,
        """
        import os
        import sys

        PRELOADED = [name for name in ("torch", "wave") if name in sys.modules]
        IMPORTED_BY = os.getpid()

        import wave
        from stoker import DataLoader

        def look(_):
            return PRELOADED, IMPORTED_BY == os.getpid()

        if __name__ == "__main__":
            options = {"collate_fn": look, "multiprocessing_context": "forkserver"}
            print(*DataLoader([0], num_workers=1, **options))
        """,
    )
    assert output == ("(['torch', 'wave'], True)\n", "")
