"""Memory and descriptors stay bounded, and running short of either is survivable."""

import itertools
import math
import resource
import shutil
import subprocess

import psutil
import pytest
import torch

from stoker import DataLoader
from tests.support import leaks
from tests.support.compare import values
from tests.support.datasets import IMAGE, Computed, InWorkers, image, labelled_image
from tests.support.events import eventually
from tests.support.processes import isolated, linux_only, run_script, wait_until_idle, worker_pids

pytestmark = linux_only

IMAGE_BYTES = 4 * math.prod(IMAGE)
MEGABYTE = 2**20


def firsts(batches):
    return [number for batch in batches for number in batch[:, 0, 0, 0].tolist()]


@pytest.mark.parametrize("label_size", [1, 20_000], ids=["small labels", "large labels"])
def test_keeping_the_labels_does_not_keep_the_images(label_size):
    def load(index):
        return torch.zeros(MEGABYTE), torch.full((label_size,), float(index))

    loader = DataLoader(Computed(load, 200), 4, num_workers=2, persistent_workers=True)
    before = psutil.Process().memory_info().rss
    labels = [batch[1] for batch in loader if batch[0].max() == 0]
    growth = psutil.Process().memory_info().rss - before
    assert values(label[:, -1] for label in labels) == list(range(200))
    assert max(growth, leaks.buffer_bytes()) < 400 * MEGABYTE  # the images come to 800


def test_buffers_go_once_the_kept_batches_do():
    baseline = leaks.Baseline()
    with DataLoader(Computed(image, 40), 2, num_workers=2) as loader:
        batches = list(loader)
    assert firsts(batches) == list(range(40))
    del batches
    assert eventually(lambda: not baseline.leaks(), within=3), baseline.leaks()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("persistent", [False, True])
def test_memory_and_descriptors_are_flat_over_epochs(persistent):
    loader = DataLoader(Computed(image, 64), 4, num_workers=2, persistent_workers=persistent)
    memory, descriptors = [], []
    for _ in range(20):
        assert firsts(loader) == list(range(64))
        family = [psutil.Process(), *leaks.children()]
        memory.append(sum(process.memory_info().rss for process in family) + leaks.buffer_bytes())
        descriptors.append(sum(process.num_fds() for process in family))
    assert max(memory[10:]) - max(memory[:10]) < 64 * IMAGE_BYTES
    assert max(descriptors[10:]) <= max(descriptors[:10]) + 4


@pytest.mark.usefixtures("route")
def test_breaking_off_many_times_piles_nothing_up():
    loader = DataLoader(Computed(image, 1000), 2, num_workers=2)
    held = []
    for _ in range(15):
        assert firsts(itertools.islice(loader, 3)) == list(range(6))
        held.append((len(leaks.children()), len(leaks.descriptors())))
    assert held[-1][0] <= 2
    assert held[-1][1] <= max(count for _, count in held[:5]) + 8


@pytest.mark.usefixtures("route")
def test_memory_limit_bounds_what_is_loaded_ahead(journal):
    def load(index):
        journal.add(index)
        return image(index)

    loader = DataLoader(
        Computed(load, 96), 4, num_workers=2, prefetch_factor=8, memory_limit=3 * 4 * IMAGE_BYTES
    )
    iterator = iter(loader)
    for delivered in range(1, 7):
        assert firsts([next(iterator)])[0] == 4 * (delivered - 1)
        wait_until_idle(worker_pids(iterator))
        # A worker learns the size of a batch by loading it, so each may be one over the limit.
        assert len(journal.entries()) / 4 - delivered <= 3 + 2
    assert firsts(iterator) == list(range(24, 96))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("in_order", [True, False])
def test_batches_larger_than_the_memory_limit_get_through_and_can_be_kept(in_order):
    loader = DataLoader(Computed(image, 24), 2, num_workers=2, memory_limit=1, in_order=in_order)
    assert sorted(firsts(list(loader))) == list(range(24))


def load_more_than_fits(limit, collate):
    # One number expanded to 512 MB: only the transport needs the memory.
    dataset = Computed(lambda _: torch.ones(1).expand(128 * MEGABYTE), 8)
    in_use = psutil.Process().memory_info().vms if limit == resource.RLIMIT_AS else 0
    resource.setrlimit(limit, (in_use + 400 * MEGABYTE, resource.RLIM_INFINITY))
    loader = DataLoader(dataset, 2, num_workers=1, collate_fn=collate)
    with pytest.raises(MemoryError) as caught:
        list(loader)
    return str(caught.value), loader.stats().restarts


def collate_by_default(samples):
    return {"inputs": torch.utils.data.default_collate(samples)}


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("collate", [None, collate_by_default])
@pytest.mark.parametrize("limit", ["RLIMIT_FSIZE", "RLIMIT_AS"])
def test_running_out_of_memory_is_an_error_and_not_a_signal(limit, collate):
    message, restarts = isolated(load_more_than_fits, getattr(resource, limit), collate)
    assert "memory" in message.lower()
    assert restarts == 0


def keep_everything_with_few_descriptors(function):
    resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
    batches = list(DataLoader(InWorkers(Computed(function, 300)), num_workers=2))
    return [(int(inputs.min()), int(label)) for inputs, label in batches]


def labelled_row(index):
    return torch.full((64,), index), torch.tensor(index)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("function", [labelled_row, labelled_image])
def test_kept_batches_hold_no_descriptors(function):
    assert isolated(keep_everything_with_few_descriptors, function) == [(n, n) for n in range(300)]


def test_a_tiny_dev_shm(tmp_path):
    mount = 'mount -t tmpfs -o size=512k tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("a private /dev/shm is not allowed here")
    output = run_script(
        tmp_path,
        """
        import torch
        from torch.utils.data import default_collate
        from stoker import DataLoader

        rows = [torch.full((400_000,), float(n)) for n in range(12)]
        for collate in (None, list, lambda samples: default_collate(samples)[:, 1:]):
            loader = DataLoader(rows, 3, num_workers=2, collate_fn=collate)
            got = [row[-1].item() for batch in loader for row in batch]
            print(got == list(range(12)), loader.stats().workers)
        """,
        prefix=prefix,
        env={"STOKER_PORTABLE": ""},
    )
    assert output == ("True 2\n" * 3, "")
