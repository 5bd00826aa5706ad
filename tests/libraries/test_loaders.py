"""Libraries with loaders of their own, before and after stoker.install().

Each test stands for rows of the table in docs/frameworks.md: served or not, same bits, resume.
"""

import atexit
import itertools
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker.cli.verify.comparison import first_difference
from stoker.cli.verify.fields import fields_of
from tests.frameworks.host import OFFLINE
from tests.support.processes import in_own_process


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    folders = dict.fromkeys(("HOME", "YOLO_CONFIG_DIR", "TMPDIR"), str(tmp_path))
    for name, value in {**OFFLINE, **folders, "YOLO_OFFLINE": "true"}.items():
        monkeypatch.setenv(name, value)


def build(make):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return make()


def batches(loader, epochs=1, count=None):
    whole = itertools.chain.from_iterable(loader for _ in range(epochs))
    return [list(fields_of(batch)) for batch in itertools.islice(whole, count)]


def assert_same(expected, found):
    assert expected
    difference = first_difference((expected, found), ("torch", "stoker"))
    assert difference is None, str(difference)


def compare(*makes, **defaults):
    """Two epochs of each under torch and under stoker. Returns stoker's loaders."""
    expected = [batches(build(make), 2) for make in makes]
    stoker.install(**defaults)
    loaders = []
    for make, torchs in zip(makes, expected, strict=True):
        loaders.append(build(make))
        assert_same(torchs, batches(loaders[-1], 2))
    return loaders


def state_after(loader, steps, owner=None):
    for step, _ in enumerate(loader, 1):
        if step == steps:
            time.sleep(0.1)  # a step, during which a thread reads on
            return (owner or loader).state_dict()
    raise AssertionError("the epoch is too short")


def assert_resumes(make):
    whole = batches(build(make))
    state = state_after(build(make), 2)
    resumed = build(make)
    resumed.load_state_dict(state)
    assert_same(whole[2:], batches(resumed))


def assert_resume_warns(make, words, inner=lambda loader: loader):
    loader = build(make)
    with pytest.warns(stoker.StokerWarning, match=words):
        state = state_after(loader, 2, inner(loader))
    with pytest.warns(stoker.StokerWarning, match=words):
        inner(build(make)).load_state_dict(state)


def write_images(folder, count=16):
    folder.mkdir(parents=True)
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).resize((160, 120)).save(folder / f"{number}.jpg")


@in_own_process
def test_timm(tmp_path):
    from timm.data import ImageDataset, create_loader

    write_images(tmp_path / "images" / "one")

    def maker(**how):
        how = {"is_training": True, "num_workers": 2, "device": torch.device("cpu"), **how}
        augment = {"auto_augment": "rand-m9", "re_prob": 0.5}
        return lambda: create_loader(ImageDataset(f"{tmp_path}/images"), 32, 2, **augment, **how)

    plain, prefetching = maker(use_prefetcher=False), maker()
    endless = maker(use_prefetcher=False, use_multi_epochs_loader=True)
    for loader in compare(plain, prefetching, endless):
        assert getattr(loader, "loader", loader).stats().batches == 16
    assert_resumes(plain)
    assert_resume_warns(prefetching, "timm.data.loader.*takes batches", lambda outer: outer.loader)
    assert_resume_warns(endless, "MultiEpochsDataLoader cuts epochs")


@in_own_process
def test_ultralytics(tmp_path):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_dataloader, build_yolo_dataset

    write_images(tmp_path / "images")
    (tmp_path / "labels").mkdir()
    for number in range(16):
        (tmp_path / "labels" / f"{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.4 0.6\n")

    def make():
        data = {"names": {0: "a", 1: "b"}, "channels": 3}
        dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), tmp_path / "images", 2, data)
        return build_dataloader(dataset, 2, 2, device="cpu")

    (loader,) = compare(make)
    assert loader.stats().batches == 16 and loader.stats().workers == loader.num_workers > 0
    loader.reset()  # as when it turns mosaics off
    assert len(batches(loader)) == 8
    assert_resume_warns(make, "InfiniteDataLoader cuts epochs")


@in_own_process
def test_monai():
    from monai.data import DataLoader, Dataset, ThreadDataLoader
    from monai.transforms import Compose, RandFlipd, RandGaussianNoised

    def maker(kind, is_random=True, **how):
        def make():
            volumes = [{"scan": torch.full((1, 4, 4, 4), float(index))} for index in range(16)]
            steps = Compose([RandFlipd("scan", 0.5), RandGaussianNoised("scan", 0.5)])
            dataset = Dataset(volumes, steps if is_random else None)
            return kind(dataset, batch_size=2, shuffle=is_random, num_workers=2, **how)

        return make

    plain, threaded = maker(DataLoader), maker(ThreadDataLoader)
    # Its threads seed the process's generators in a race, so nothing random is repeatable.
    thread_workers = maker(ThreadDataLoader, is_random=False, use_thread_workers=True)
    expected = batches(build(thread_workers))
    for loader in compare(plain, threaded):
        assert loader.stats().batches == 16
        loader.state_dict()  # between epochs no thread holds a batch
    assert_resumes(plain)
    assert_resume_warns(threaded, "The thread .* takes batches")
    with pytest.warns(stoker.StokerWarning, match="context is a _ProcessThreadContext"):
        assert_same(expected, batches(build(thread_workers)))


@in_own_process
def test_speechbrain(tmp_path):
    from speechbrain.dataio.dataloader import make_dataloader
    from speechbrain.utils.checkpoints import Checkpointer

    def make():
        return make_dataloader(list(range(16)), batch_size=2, shuffle=True, num_workers=2)

    with pytest.warns(stoker.StokerWarning, match="speechbrain.* has patched torch's iterator"):
        (loader,) = compare(make)
        assert not loader.stats().served
        whole, loader = batches(make()), make()
        batches(loader, count=3)
        Checkpointer(tmp_path, {"loader": loader}).save_checkpoint(end_of_epoch=False)
        resumed = make()
        Checkpointer(tmp_path, {"loader": resumed}).recover_if_possible()
        assert_same(whole[3:], batches(resumed))


@in_own_process
def test_torchio():
    import torchio

    def subjects():
        scans = (torchio.ScalarImage(tensor=torch.rand(1, 8, 8, 8)) for _ in range(8))
        return torchio.SubjectsDataset(
            [torchio.Subject(scan=s) for s in scans], torchio.RandomFlip()
        )

    def whole():
        return torchio.SubjectsLoader(subjects(), batch_size=2, shuffle=True, num_workers=2)

    def patches():
        queue = torchio.Queue(subjects(), 8, 4, torchio.UniformSampler(4), num_workers=2)
        return torchio.SubjectsLoader(queue, batch_size=4)

    with pytest.warns(stoker.StokerWarning, match="keeps num_workers=0"):
        loaders = compare(whole, patches, num_workers=2)
    assert [loader.stats().workers for loader in loaders] == [2, 0]
    assert_resumes(whole)


@in_own_process
def test_pytorch_geometric():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader, PrefetchLoader, RandomNodeLoader

    def graph(nodes):
        return Data(x=torch.rand(nodes, 3), edge_index=torch.randint(nodes, (2, 3 * nodes)))

    def graphs():
        return DataLoader([graph(n) for n in range(2, 18)], 2, shuffle=True, num_workers=2)

    def parts():
        return RandomNodeLoader(graph(64), 8, shuffle=True, num_workers=2)

    for loader in compare(graphs, parts):
        assert loader.stats().batches == 16
    assert_resumes(graphs)
    assert_resumes(parts)
    assert_resume_warns(
        lambda: PrefetchLoader(graphs()), "prefetch.*takes batches", lambda outer: outer.loader
    )


@in_own_process
def test_mosaic_streaming(tmp_path):
    from streaming import MDSWriter, StreamingDataLoader, StreamingDataset

    with MDSWriter(out=f"{tmp_path}/shards", columns={"row": "int"}, size_limit=256) as writer:
        for row in range(64):
            writer.write({"row": row})
    copies = itertools.count()

    def make():
        local = tmp_path / f"copy-{next(copies)}"  # it refuses two datasets in one folder
        os.symlink(tmp_path / "shards", local)
        dataset = StreamingDataset(local=str(local), batch_size=4, shuffle=True)
        return StreamingDataLoader(dataset, batch_size=4, num_workers=2)

    try:
        (loader,) = compare(make)
        assert loader.stats().batches == 32
        assert_resumes(make)
    finally:
        atexit._run_exitfuncs()  # which unlink its shared memory, and which a fork would skip


@in_own_process
def test_litdata(tmp_path):
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.cache import Cache

    cache = Cache(f"{tmp_path}/chunks", chunk_size=8)
    for row in range(64):
        cache[row] = row
    cache.done()
    cache.merge()

    def make(**how):
        dataset = StreamingDataset(f"{tmp_path}/chunks", shuffle=True)
        return StreamingDataLoader(dataset, batch_size=4, num_workers=2, **how)

    (loader,) = compare(make, num_workers=1)
    assert loader.num_workers == 2
    assert not loader.stats().served and "iterator of its own" in loader.stats().start_reason
    assert_resumes(make)
    with pytest.warns(stoker.StokerWarning, match="ignores on_error='skip'"):
        batches(make(on_error="skip"))


@in_own_process
def test_torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")

    def make():
        return StatefulDataLoader(range(16), batch_size=2, shuffle=True, num_workers=2)

    (loader,) = compare(make)
    assert not loader.stats().served
    assert_resumes(make)
