"""Native thread pools that the training process has used do not hang its forks."""

import gc
import multiprocessing
import time

import numpy as np
import psutil
import pytest
import torch

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import Computed, InWorkers
from tests.support.events import eventually
from tests.support.optional import optional
from tests.support.processes import isolated, linux_only
from tests.support.video import FRAMES, write_clip

av = optional("av")
cv2 = optional("cv2")

pytestmark = linux_only


def load(function, **options):
    loader = DataLoader(InWorkers(Computed(function, 8)), 2, num_workers=2, **options)
    return values(loader)


def wait_for_pools_to_sleep():
    def others_are_still():
        before = psutil.Process().threads()[1:]
        time.sleep(0.03)
        return psutil.Process().threads()[1:] == before

    assert eventually(others_are_still)


def resize(index):
    return int(cv2.resize(np.full((1100, 1300, 3), index, np.uint8), (1000, 800))[400, 500, 1])


def resize_after_a_preview(threads_in_worker):
    cv2.setNumThreads(4)
    resize(0)
    wait_for_pools_to_sleep()
    init = None if threads_in_worker is None else lambda _: cv2.setNumThreads(threads_in_worker)
    epochs = [[*load(resize, worker_init_fn=init), resize(8)] for _ in range(2)]
    return epochs, cv2.getNumThreads()


@pytest.mark.parametrize("threads_in_worker", [None, 0, 1, 2])
def test_opencv_after_a_preview(threads_in_worker):
    assert isolated(resize_after_a_preview, threads_in_worker) == ([list(range(9))] * 2, 4)


def opencv_threads_in_workers():
    cv2.setNumThreads(4)
    return load(lambda _: cv2.getNumThreads())


def test_opencv_is_capped_in_workers():
    assert isolated(opencv_threads_in_workers) == [1] * 8


def parallel_maximum(index):
    torch.set_num_threads(2)
    return int((torch.zeros(1_500_000) + index).max())


def openmp_on_both_sides():
    parallel_maximum(0)
    epochs = [[*load(parallel_maximum), parallel_maximum(8)] for _ in range(2)]
    return epochs, torch.get_num_threads()


def test_openmp_in_the_parent_and_then_in_workers():
    assert isolated(openmp_on_both_sides) == ([list(range(9))] * 2, 2)


def load_numbers():
    return load(int)


def load_in_a_fork_of(use_a_pool):
    cv2.setNumThreads(4)
    use_a_pool(0)
    wait_for_pools_to_sleep()
    with multiprocessing.Pool(1) as pool:
        return pool.apply_async(load_numbers).get(15)


@pytest.mark.parametrize("use_a_pool", [parallel_maximum, resize])
def test_a_training_process_that_is_itself_a_fork_with_a_dead_pool(use_a_pool):
    assert isolated(load_in_a_fork_of, use_a_pool) == list(range(8))


def collect_in_workers_after_a_preview(path):
    def count_frames():
        container = av.open(path)
        container.streams.video[0].thread_count = 2
        container.streams.video[0].thread_type = "AUTO"
        return sum(1 for _ in container.decode(video=0))

    def collect(index):
        gc.collect()
        return index

    gc.disable()
    return count_frames(), load(collect)


def test_workers_do_not_finalise_the_garbage_of_the_parent(tmp_path):
    path = write_clip(tmp_path / "clip.mp4")
    assert isolated(collect_in_workers_after_a_preview, path) == (FRAMES, list(range(8)))
