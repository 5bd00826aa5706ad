"""What holds for every reader."""

import pickle
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset

from stoker import DataLoader, StokerWarning
from stoker.readers import Images, LmdbShards, TarShards, Video
from tests.readers import data
from tests.support.processes import run_script

EXAMPLES = Path(__file__).parents[2] / "examples"


def images(folder, *more):
    paths = [data.write(folder / f"{n}.png", data.flat(n)) for n in range(48)]
    return Images([(path, 0) for path in (*paths, *more)], 8)


def video(folder, *more):
    return Video([*(data.write_video(folder / f"{n}.mp4", 20 + 8 * n) for n in range(2)), *more])


def lmdb_shards(folder, *more):
    paths = [data.write_lmdb(folder / f"db{n}", range(16 * n, 16 * n + 16)) for n in range(3)]
    return LmdbShards([*paths, *more], data.value_of)


def tar_shards(folder, *more):
    paths = [
        data.write(folder / f"{n}.tar", data.numbered_tar(range(24 * n, 24 * n + 24), mode))
        for n, mode in enumerate(["w", "w:gz"])
    ]
    return TarShards([*paths, *more], data.class_of)


every_reader = pytest.mark.parametrize("make", [images, video, lmdb_shards, tar_shards])


def plain(sample):
    return torch.as_tensor(sample[0] if isinstance(sample, tuple | list) else sample).tolist()


def rows(loader):
    return [row for batch in loader for row in plain(batch)]


@every_reader
@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (torch.utils.data.DataLoader, {"num_workers": 2}),
        (DataLoader, {"num_workers": 3, "persistent_workers": True}),
        (DataLoader, {"num_workers": 2, "threads": 4, "schedule": "sample"}),
    ],
    ids=["torch", "stoker", "threads"],
)
def test_workers_read_what_the_parent_has_read(tmp_path, make, loader, options):
    reader = make(tmp_path)
    expected = list(map(plain, reader))
    assert len(expected) == 48
    batches = loader(reader, 5, sampler=reader.sampler(), **options)
    sampler = reader.sampler()
    for _ in range(2):
        assert rows(batches) == [expected[index] for index in sampler]
    assert list(map(plain, reader)) == expected


@every_reader
def test_threads_and_copies(tmp_path, make):
    reader = make(tmp_path)
    expected = list(map(plain, reader))
    order = [*range(48), *torch.randperm(48).tolist()] * 2
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(pickle.loads(pickle.dumps(reader)).__getitem__, order)
        assert list(map(plain, found)) == [expected[index] for index in order]


def test_fresh_interpreters(tmp_path):
    joined = ConcatDataset([make(tmp_path) for make in (images, video, lmdb_shards, tar_shards)])
    expected = list(map(plain, joined))
    loader = DataLoader(joined, 48, num_workers=1, multiprocessing_context="spawn")
    assert rows(loader) == expected


@every_reader
def test_bad_files_obey_on_error(tmp_path, make):
    bad = [tmp_path / "gone", data.write(tmp_path / "empty", b"")]
    reader = make(tmp_path, *bad, data.write(tmp_path / "junk", b"junk" * 3000))
    with pytest.raises(FileNotFoundError, match=r"48.*gone"):
        rows(DataLoader(reader, 17, num_workers=1))
    with pytest.warns(StokerWarning):
        found = rows(DataLoader(reader, 17, num_workers=1, on_error="skip"))
    assert found == [plain(reader[index]) for index in range(48)]


def test_importing_needs_no_optional_package(tmp_path):
    stdout, _ = run_script(
        tmp_path,
        """
        import sys
        import stoker.readers

        optional = "PIL av lmdb fsspec s3fs aiohttp simplejpeg torchvision cykooz_resizer"
        print([name for name in optional.split() if name in sys.modules])
        """,
    )
    assert stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("module", "reader", "location", "extra"),
    [
        ("av", Video, "a.mp4", "video"),
        ("lmdb", LmdbShards, "a", "lmdb"),
        ("braceexpand", TarShards, "{0..1}.tar", "tar"),
        ("aiohttp", TarShards, "http://127.0.0.1:1/a.tar", "remote"),
    ],
)
def test_a_missing_extra_names_its_command(monkeypatch, module, reader, location, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        reader(location)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("video_reader.py", "101 of 101 frames, 101 with the right label"),
        ("lmdb_reader.py", "2048 records, 2048 distinct"),
    ],
)
def test_examples(name, result, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert result in capsys.readouterr().out
