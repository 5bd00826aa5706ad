"""Workers on Windows. Each takes seconds to start, so a test checks several things with the same.

The fixture `nothing_left_behind` finds any process or temporary file that outlives a test.
"""

import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset

import stoker
from stoker import DataLoader, StokerWarning
from tests.support.compare import assert_like_torch, assert_same, seed_everything, values
from tests.support.datasets import IMAGE, Computed, InWorkers, draws, image
from tests.support.processes import die

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:.*during start-up:stoker.StokerWarning"),
]


def drawn_image(index):
    return {"image": image(index) + torch.rand(IMAGE), "draws": draws(), "name": str(index)}


class DiesOnce(Computed):
    def __init__(self, flag):
        super().__init__(drawn_image, 24)
        self.flag = flag

    def __getitem__(self, index):
        if index == 13 and self.flag.claim():
            die()
        return super().__getitem__(index)


def test_a_killed_worker_is_replaced_and_the_bits_stay_torchs(flag):
    loader = DataLoader(DiesOnce(flag), 4, num_workers=1)
    seed_everything()
    with pytest.warns(StokerWarning, match="sample 13"):
        found = list(loader)
    seed_everything()
    assert_same(found, list(torch.utils.data.DataLoader(DiesOnce(flag), 4, num_workers=1)))
    assert (loader.stats().restarts, loader.stats().start_method) == (1, "spawn")


def test_persistent_workers_give_torchs_bits_after_a_break():
    dataset = InWorkers(Computed(drawn_image, 40))
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    assert_like_torch(dataset, (None, None, 3), **options)


def test_a_resumed_epoch_goes_on_with_the_same_draws():
    def make():
        return DataLoader(Computed(drawn_image, 24), 4, shuffle=True, num_workers=2)

    loader, resumed, rest = make(), make(), []
    for step, batch in enumerate(loader):
        rest += [batch] * (step > 2)
        if step == 2:
            state = loader.state_dict()
    resumed.load_state_dict(state)
    assert_same(list(resumed), rest)


def stalls_at_3(index):
    if index == 3:
        time.sleep(600)
    return index


def test_a_stall_is_reported_with_its_sample_and_line():
    with DataLoader(Computed(stalls_at_3), num_workers=1, stall_warning=2) as loader:
        with pytest.raises(StokerWarning, match="sample 3") as report:
            list(loader)
        assert "in stalls_at_3" in str(report.value) and "time.sleep(600)" in str(report.value)


def crashes_at_2(index):
    if index == 2:
        os._exit(0xC0000005 - 2**32)  # the status of an access violation
    return index


def test_a_sample_that_crashes_is_named_and_can_be_skipped():
    loader = DataLoader(Computed(crashes_at_2, 4), 2, num_workers=1, on_error="skip")
    with pytest.warns(StokerWarning) as caught:
        assert values(loader) == [0, 1, 3]
    assert any("crashed with Windows status 0xC0000005" in str(one.message) for one in caught)


def test_a_dataset_that_cannot_be_pickled_is_loaded_here_with_a_warning(capfd):
    dataset = Computed()
    dataset.lock = threading.Lock()
    loader = DataLoader(dataset, 4, num_workers=2)
    with pytest.warns(StokerWarning, match="dataset.lock.*cannot be pickled"):
        assert values(loader) == list(range(16))
    assert capfd.readouterr().err == ""


class Sharing(Dataset):
    """Holds one of each thing that reaches a worker by a way of its own."""

    def __init__(self):
        self.names = stoker.SharedList(str(index) for index in range(16))
        self.table = np.arange(1 << 20)
        self.seen = torch.zeros(16).share_memory_()
        self.computed = multiprocessing.Value("i", 0)
        self.double = lambda value: 2 * value

    def __len__(self):
        return 16

    @stoker.cached
    def picture(self, index):
        with self.computed.get_lock():
            self.computed.value += 1
        return image(self.double(int(self.table[int(self.names[index])])))

    def __getitem__(self, index):
        self.seen[index] += 1
        return self.picture(index)


def test_shared_objects_split_batches_and_the_cache():
    dataset = Sharing()
    options = {"num_workers": 2, "persistent_workers": True, "schedule": "sample", "cache": "64M"}
    with DataLoader(InWorkers(dataset), 8, shuffle=True, **options) as loader:
        for _ in range(3):
            pictures = torch.cat(list(loader))
            assert (pictures == pictures[:, :1, :1, :1]).all()
            assert sorted(pictures[:, 0, 0, 0].tolist()) == list(range(0, 32, 2))
    assert dataset.seen.tolist() == [3] * 16
    assert dataset.computed.value == 16


def test_the_readers_in_a_worker(tmp_path, monkeypatch):
    from tests.readers import test_in_loaders as readers

    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    makers = readers.images, readers.video, readers.lmdb_shards, readers.tar_shards
    dataset = ConcatDataset([make(tmp_path) for make in makers])
    found = list(DataLoader(InWorkers(dataset, 1), None, num_workers=1))
    assert len(found) == 4 * 48
    assert list(map(readers.plain, found)) == [readers.plain(dataset[n]) for n in range(4 * 48)]
