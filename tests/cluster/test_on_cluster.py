"""executor="ray" on a cluster of two nodes. The tests run in the cluster's driver."""

import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time
import types
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import stoker
from stoker.ray import actors, remote_worker, session
from tests.cluster import driver as nodes
from tests.cluster.driver import cluster_becomes_empty, living_actors, on_cluster
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import (
    BAD,
    SIZE,
    Augmented,
    Computed,
    InWorkers,
    faulty,
    image,
    labelled_image,
    raiser,
    seed_own_generators,
    with_draws,
)
from tests.support.events import block_forever, eventually
from tests.support.leaks import buffer_mappings
from tests.support.messages import assert_mentions, last_line_of, stoker_warnings, warns_once
from tests.support.processes import (
    all_exit,
    die,
    isolated,
    linux_only,
    segfault,
    training_process,
    worker_pids,
)

pytestmark = linux_only

SETTING = {"scale": 1}
_open_loaders = []


@pytest.fixture
def nothing_left_behind():
    """Idle actors pass from test to test. The tests of shutdown and `ray_folder` look for leaks."""


def on_ray(dataset, batch_size=8, num_workers=2, **options):
    """The loader stays open, so that the next one takes over its actors and need not wait."""
    loader = stoker.DataLoader(
        dataset, batch_size, num_workers=num_workers, executor="ray", **options
    )
    _open_loaders.append(loader)
    return loader


def close_all():
    while _open_loaders:
        _open_loaders.pop().close()


def assert_like_local(dataset, epochs=(None, None), **options):
    loader = on_ray(dataset, **options)
    got = record_run(loader, epochs)
    with stoker.DataLoader(dataset, 8, num_workers=2, **options) as local:
        assert_same(got, record_run(local, epochs), "epochs")
    assert (loader.stats().start_method, loader.stats().workers) == ("ray", 2)
    assert loader.stats().batches == local.stats().batches


def described(index):
    info = get_worker_info()
    return index * SETTING["scale"], info.id, info.num_workers, info.seed, len(info.dataset)


def mixed(index):
    square = np.random.rand(200, 200)
    return {"image": image(index), "product": square @ square, "name": f"n{index}"}


@on_cluster
def test_batches_and_draws_are_those_of_local_workers():
    options = {"shuffle": True, "worker_init_fn": seed_own_generators}
    assert_like_local(InWorkers(Computed(mixed, 36)), shuffle=True)
    assert_like_local(Augmented(labelled_image, 44), **options)
    assert_like_local(Augmented(labelled_image, 44), schedule="sample", **options)
    assert_like_local(Computed(lambda i: (i, stoker.rng().random()), 44), threads=4)


@on_cluster
def test_images_take_the_fast_path_and_are_cached_on_each_node():
    pytest.importorskip("torchvision")
    from tests.images.test_in_loaders import AUGMENTED, Photos

    assert_like_local(Photos(AUGMENTED[0]), shuffle=True, cache="16M")
    stats = _open_loaders[-1].stats()
    assert stats.fast_image_share > 0.7
    assert stats.cache_hits > 0  # a worker finds what those of the last epoch left on its node


@on_cluster
def test_workers_have_their_info_and_see_globals_as_they_are_now():
    SETTING["scale"] = 3
    assert_like_local(Computed(described))


@on_cluster
def test_per_worker_and_shared_list():
    assert_like_local(stoker.PerWorker(Computed, with_draws, 24), epochs=[None])
    assert_like_local(stoker.SharedList({"n": n} for n in range(24)), epochs=[None])


def as_if_in_a_notebook(source):
    exec(source, vars(sys.modules["__main__"]))
    return sys.modules["__main__"]


@on_cluster
def test_classes_of_a_notebook_come_back_as_themselves():
    cell = as_if_in_a_notebook(
        "import collections\n"
        "Key = collections.namedtuple('Key', 'n')\n"
        "class Box:\n"
        "    def __init__(self, n): self.n = n\n"
        "class Boxes:\n"
        "    def __getitem__(self, key): return Box(6 // key.n)\n"
    )
    keys = [cell.Key(n) for n in range(4)]
    loader = on_ray(cell.Boxes(), 4, sampler=keys, collate_fn=list, on_error="skip")
    with warns_once("ZeroDivisionError"):
        (batch,) = loader
    assert [(type(box), box.n) for box in batch] == [(cell.Box, n) for n in (6, 3, 2)]
    assert [type(key) for key in loader.stats().errors] == [cell.Key]


@on_cluster
def test_errors_keep_their_type_and_policies_apply():
    dataset = faulty(raiser(KeyError, "no label"))
    batches = iter(on_ray(dataset))
    with pytest.raises(KeyError) as caught:
        list(batches)
    assert_mentions(caught.value, BAD, "no label")
    assert values(batches) == list(range(144, SIZE))
    for policy in ("skip", "replace"):
        with stoker_warnings() as texts:
            assert_like_local(dataset, epochs=[None], on_error=policy)
        assert texts[0] == texts[1]


@on_cluster
def test_a_killed_worker_is_replaced_with_the_same_draws(flag):
    dataset = Augmented(lambda index: index == BAD and flag.claim() and die())
    loader = on_ray(dataset, worker_init_fn=seed_own_generators)
    with warns_once(BAD, "SIGKILL", r"on 127\.0\.0\.1"):
        got = record_run(loader, [None])
    local = stoker.DataLoader(dataset, 8, num_workers=2, worker_init_fn=seed_own_generators)
    assert_same(got, record_run(local, [None]))
    assert loader.stats().restarts == 1


@on_cluster
def test_a_sample_that_crashes_is_named_and_skipped():
    loader = on_ray(faulty(segfault), on_error="skip")
    with stoker_warnings() as texts:
        assert values(loader) == [n for n in range(SIZE) if n != BAD]
    assert_mentions(texts[-1], BAD, "SIGSEGV")
    assert loader.stats().errors == [BAD]


def hold_the_gil():
    list(map(ctypes.PyDLL(None).sleep, [600] * 9))  # a signal ends only one of these


@on_cluster
def test_a_stall_is_reported_with_its_line_and_then_timed_out():
    loader = on_ray(faulty(hold_the_gil), stall_warning=0.7, timeout=2, on_error="skip")
    with stoker_warnings() as texts:
        assert values(loader) == [n for n in range(SIZE) if n != BAD]
    stall = next(text for text in texts if f"sample {BAD}" in text)
    assert_mentions(stall, "no progress", last_line_of(hold_the_gil), "keeps waiting")
    assert_mentions(texts[-1], BAD, "timed out")


def deadlock_once(flag):
    lock = threading.Lock()
    lock.acquire()
    lock.acquire() if flag.claim() else None


@on_cluster
def test_a_deadlock_is_proven_and_repaired(flag):
    with warns_once(BAD, "deadlocked", last_line_of(deadlock_once)):
        assert values(on_ray(faulty(functools.partial(deadlock_once, flag)))) == list(range(SIZE))


def buffers():
    return {line.split()[4] for line in buffer_mappings()}


@on_cluster
def test_memory_limit_bounds_the_buffers_of_the_training_process():
    gc.collect()
    before, most = buffers(), 0
    loader = on_ray(Computed(image, 96), prefetch_factor=6, memory_limit=5 << 20)
    for number, batch in enumerate(loader):
        assert batch[0, 0, 0, 0] == 8 * number
        most = max(most, len(buffers() - before))
    assert 0 < most <= 5  # of 12 in the window: two in flight, two in the loop, one returned


@on_cluster
def test_a_module_that_the_nodes_lack_is_named():
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    exec("def load(index): return index", vars(module))
    batches = iter(on_ray(Computed(module.load, 8)))
    with pytest.raises(ModuleNotFoundError) as caught:
        next(batches)
    assert_mentions(caught.value, "only_here", "Ray node", "runtime_env")
    assert list(batches) == []


def held_late(flag, index):
    if index >= 100:
        flag.wait()
    return image(index)


# Before the next test, which takes the second node away.
@on_cluster
def test_free_cpus_that_lie_on_two_nodes_are_room():
    import ray

    close_all()
    assert cluster_becomes_empty()
    taken = ray.util.placement_group([{"CPU": 0.5}, {"CPU": 1.5}], "STRICT_SPREAD")
    try:
        assert taken.wait(30)
        with mock.patch.object(actors, "_PLACEMENT_TIMEOUT", 1):
            (actor,) = actors.create(session.connect(), 1)
        actor.kill()
    finally:
        ray.util.remove_placement_group(taken)
    assert cluster_becomes_empty()


@on_cluster
def test_a_killed_node_loses_no_sample_though_it_held_more_than_max_restarts(flag):
    dataset = Augmented(functools.partial(held_late, flag))
    options = {"num_workers": 3, "worker_init_fn": seed_own_generators, "max_restarts": 1}
    loader = on_ray(dataset, generator=torch.Generator().manual_seed(0), **options)
    batches = iter(loader)
    got = [next(batches) for _ in range(8)]
    (node,) = nodes.cluster.worker_nodes
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    assert sum(raylet in psutil.Process(pid).parents() for pid in worker_pids(batches)) == 2
    nodes.cluster.remove_node(node, allow_graceful=False)
    flag.set()
    with warns_once("lost", "node"):
        got += batches
    seeded = torch.Generator().manual_seed(0)
    assert_same(got, list(stoker.DataLoader(dataset, 8, generator=seeded, **options)))
    assert loader.stats().restarts == 2


def freeze_own_host(flag):
    if flag.claim():
        time.sleep(0.5)  # for the host to report this sample
        os.kill(os.getppid(), signal.SIGSTOP)


@on_cluster
def test_a_timeout_blames_no_sample_for_a_silent_machine(flag):
    loader = on_ray(faulty(functools.partial(freeze_own_host, flag)), timeout=1, on_error="skip")
    with mock.patch.object(remote_worker, "_REPLY_TIMEOUT", 1), warns_once("no longer answers"):
        assert values(loader) == list(range(SIZE))


@on_cluster
def test_persistent_workers_and_their_close():
    dataset, options = Augmented(labelled_image, 44), {"worker_init_fn": seed_own_generators}
    assert_like_local(dataset, epochs=(None, 2, None), persistent_workers=True, **options)
    assert len(_open_loaders[-1].stats().worker_memory) == 2
    pids = worker_pids(iter(_open_loaders[-1]))
    kept = list(_open_loaders[-1])
    assert living_actors()
    close_all()
    assert cluster_becomes_empty()
    assert all_exit(pids)
    assert not [thread for thread in threading.enumerate() if "relay" in thread.name]
    for *_, (images, labels) in kept:
        assert torch.equal(images.add_(1)[:, 2, -1, -1], labels + 1.0)
    del kept, images, _
    gc.collect()
    assert not buffer_mappings()


@on_cluster
def test_a_break_leaves_no_actor():
    close_all()
    for _ in on_ray(Computed(), num_workers=1):
        assert living_actors()
        break
    assert cluster_becomes_empty()


@on_cluster
def test_a_cluster_without_room_says_so():
    close_all()
    with pytest.raises(RuntimeError) as caught:
        iter(on_ray(Computed(), num_workers=100))
    assert_mentions(caught.value, "no room for 100", "CPUs are free")
    assert cluster_becomes_empty()


@on_cluster
def test_a_fork_of_a_script_that_called_ray_init_is_refused():
    if not (pid := os.fork()):
        session._latest = None  # as if no loader had used Ray
        signal.alarm(20)
        try:
            session.connect()
        except RuntimeError as error:
            os._exit("forked" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


def train_until_killed(address, journal):
    os.environ["RAY_ADDRESS"] = address

    def note_and_block(index):
        journal.add([os.getpid(), os.getppid()])
        block_forever()

    list(stoker.DataLoader(Computed(note_and_block), num_workers=1, executor="ray"))


@pytest.fixture
def address(driver, tmp_path):
    _write_address(driver, path=tmp_path / "address")
    return (tmp_path / "address").read_text()


@on_cluster
def _write_address(path):
    path.write_text(nodes.cluster.address)


def start_without_stoker(address, folder):
    import ray

    (folder / "stoker.py").write_text("raise ModuleNotFoundError('No module named stoker')")
    ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": str(folder)}})
    try:
        with pytest.raises(RuntimeError) as caught:
            list(stoker.DataLoader(Computed(), num_workers=1, executor="ray"))
    finally:
        ray.shutdown()
    return str(caught.value)


def test_a_node_without_stoker_is_a_clear_error(address, tmp_path):
    text = isolated(start_without_stoker, address, tmp_path)
    assert_mentions(text, "cannot start", "No module named stoker", "Every node needs")


def test_a_killed_training_process_leaves_no_actor(address, journal):
    with training_process(train_until_killed, address, journal) as (pid, _):
        assert eventually(journal.entries, within=60)
        os.kill(pid, signal.SIGKILL)
        assert all_exit(journal.entries()[0], within=30)


@on_cluster
def test_a_checkpoint_goes_on_with_the_same_draws():
    def make(loader):
        return loader(Computed(with_draws, SIZE), 8, shuffle=True, num_workers=2)

    with make(stoker.DataLoader) as local:
        iterator = iter(local)
        next(iterator), next(iterator), next(iterator)
        state, rest = local.state_dict(), list(iterator)
    loader = make(on_ray)
    loader.load_state_dict(state)
    assert_same(list(loader), rest, "the rest")
