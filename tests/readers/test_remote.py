import errno
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import aiohttp
import fsspec.asyn
import pytest
import torch

from stoker import DataLoader
from stoker.readers import Images, TarShards
from stoker.readers.remote import retries
from stoker.readers.remote.files import RemoteFiles, names_on
from tests.readers.data import class_of, encode, flat, number_of, numbered_tar, picture, write


@pytest.fixture(scope="module")
def served(tmp_path_factory, loopback_only):
    folder = tmp_path_factory.mktemp("served")
    (folder / ".control").mkdir()
    for number in range(1050):
        write(folder / "many" / "ab"[number // 600] / f"{number:04}.png", flat(number))
    for number in range(8):
        write(folder / "few" / ("a b", "é")[number // 4] / f"{number} #+.PNG", flat(number))
    write(folder / "few/é/.DS_Store", b"junk")
    write(folder / "few/list.csv", "path;label\né/5 #+.PNG;7\n../many/a/0003.png;1\n".encode())
    write(folder / "photo.jpg", encode(picture()))
    for number, mode in enumerate(["w", "w", "w:gz"]):
        numbers = range(10 * number, 10 * number + 10)
        write(folder / f"shards/{number}.tar", numbered_tar(numbers, mode))
    # fsspec keeps one event loop for good, which is no leak of a test's.
    fsspec.asyn.get_loop()
    command = [sys.executable, str(Path(__file__).with_name("server.py"))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **pipes) as process:
        try:
            address = f"http://127.0.0.1:{int(process.stdout.readline())}"
            loopback_only.setenv("AWS_ENDPOINT_URL", address)
            yield folder / ".control", address
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def control(served, monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", (0.001,) * 7)
    for file in served[0].iterdir():
        file.unlink()
    return served[0]


@pytest.fixture(params=["http", "s3"])
def root(request, served):
    return served[1] if request.param == "http" else "s3://bucket"


def fail(control, *faults):
    for number, fault in enumerate(faults):
        (control / f"fail-{number}").write_text(str(fault))


def requests(control):
    log = control / "log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.write_text("")
    return lines


def numbers(loader):
    return [number_of(image) for batch, _ in loader for image in batch]


def test_a_long_listing_survives_failures(root, control):
    fail(control, 503, "drop", 503)
    images = Images(f"{root}/many")
    assert (len(images), images.classes) == (1050, ["a", "b"])
    assert [(number_of(images[i][0]), images[i][1]) for i in (0, 1049)] == [(0, 0), (1049, 1)]


def test_only_the_failed_page_of_a_listing_is_asked_for_again(control):
    (control / "next-page").write_text("7")
    fail(control, *[503] * 7)
    assert len(Images("s3://bucket/many")) == 1050
    assert ["continuation-token" in line for line in requests(control)] == [False] * 8 + [True] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_ranks_on_one_host_index_a_shard_once_between_them(root, control):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(3)

    def rank():
        start.wait(20)
        assert len(TarShards(f"{root}/shards/2.tar")) == 10

    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(30)
        assert process.exitcode == 0
        process.close()
    assert sum("2.tar" in line for line in requests(control)) == 1


def test_ids_in_a_table_are_found_on_a_server(root, tmp_path):
    table = write(tmp_path / "labels.csv", b"id,label\n5 #+,7\n1 #+,8\n")
    images = Images(table, root=f"{root}/few")
    assert [(number_of(image), label) for image, label in images] == [(5, 7), (1, 8)]


def test_images_in_workers_after_the_parent(root, control):
    images = Images(f"{root}/few/")
    assert images.classes == ["a b", "é"]
    assert number_of(images[7][0]) == number_of(pickle.loads(pickle.dumps(images))[7][0]) == 7
    for loader in (DataLoader, torch.utils.data.DataLoader):
        fail(control, "drop", 503, 500, "drop", 429)
        assert numbers(loader(images, 4, num_workers=2)) == list(range(8))
    listed = Images(f"{root}/few/list.csv")
    assert (number_of(listed[0][0]), listed[0][1]) == (5, 7)
    assert number_of(listed[1][0]) == 3


def test_the_reads_of_a_batch_overlap_and_its_crops_differ(root, control):
    images = Images(f"{root}/few")
    (control / "together").touch()
    assert numbers(DataLoader(images, 4)) == list(range(8))
    (control / "together").unlink()
    ((crops, _),) = DataLoader(Images([f"{root}/photo.jpg"] * 4, 8, "random"), 4)
    assert len(crops.unique(dim=0)) == 4


def test_failures_name_their_cause(root, control):
    images = Images([f"{root}/gone.png", f"{root}/photo.jpg"])
    with pytest.raises(FileNotFoundError, match=r"image 0, .*gone\.png"):
        images[0]
    assert len(requests(control)) == 1
    fail(control, 403)
    with pytest.raises(PermissionError, match=r"photo\.jpg.*403"):
        images[1]
    fail(control, *[503] * 8)
    with pytest.raises(ConnectionError, match=r"photo\.jpg: 8 attempts failed.*503"):
        images[1]


def test_tar_shards(root, control):
    fail(control, "drop", 503, "drop")
    reader = TarShards(f"{root}/shards/{{0..3}}.tar", class_of)
    assert len(reader) == 31
    with pytest.raises(FileNotFoundError, match=r"3\.tar"):
        reader[30]
    assert len(TarShards(f"{root}/shards/*.tar")) == 30
    reader = TarShards(f"{root}/shards/", class_of)
    requests(control)
    assert reader.__getitems__(range(2, 8)) == list(range(2, 8))
    assert sum("0.tar" in line for line in requests(control)) == 1
    fail(control, "drop", 503)
    loader = DataLoader(reader, 8, sampler=reader.sampler(), num_workers=2)
    assert torch.cat(list(loader)).tolist() == list(reader.sampler())


def test_a_server_that_ignores_ranges(served, control):
    (control / "no-ranges").touch()
    reader = TarShards(f"{served[1]}/shards/0.tar", class_of)
    requests(control)
    assert [reader[index] for index in (7, 2, 9)] == [7, 2, 9]
    assert len(requests(control)) == 1


def test_the_disk_cache_saves_requests_and_is_only_a_cache(root, control, cache, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "1M")
    assert list(TarShards(f"{root}/shards/", class_of)) == list(range(30))
    reader = TarShards(f"{root}/shards/", class_of)
    requests(control)
    assert list(reader) == list(range(30))
    assert requests(control) == []
    for entry in (cache / "downloads").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert list(TarShards(f"{root}/shards/", class_of)) == list(range(30))


def test_the_disk_cache_is_bounded_across_workers(served, cache, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "2KiB")
    images = torch.utils.data.Subset(Images(f"{served[1]}/many"), range(96))
    assert numbers(DataLoader(images, 16, num_workers=2)) == list(range(96))
    assert 1000 < sum(file.stat().st_size for file in cache.glob("downloads/[!.]*")) <= 2048


def test_an_index_page_is_read_as_a_browser_would():
    page = b"""<a href="?C=N;O=D">Name</a> <a href="/">Up</a> <a href="../">Up</a> <a name=top>
        <a href="Jack's%20dog/"> <A HREF='a&amp;b/'> <a href=http_server.png> <a href="./c:d.png">
        <a href="/my%20photos/e.png#top"> <a href="http://elsewhere/my%20photos/f.png">
        <!-- <a href="gone.png"> --> <a href="http://[">"""
    names = ["Jack's%20dog/", "a&b/", "c:d.png", "e.png", "http_server.png"]
    assert names_on(page, "http://host/my photos/") == names


def test_a_signed_url_is_sent_as_it_is(served, control):
    signed = "/photo.jpg?Credential=me%40you%2F1&Signature=a%7Eb%3A"
    Images([served[1] + signed])[0]
    assert requests(control) == [signed]


def test_the_users_settings_of_fsspec_hold(served, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 7}})
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"Key": "1"}}})
    remote = RemoteFiles([served[1], "s3://bucket"])
    assert remote._system(served[1]).client_kwargs["headers"]["Key"] == "1"
    config = remote._system("s3://bucket").config_kwargs
    assert (config["read_timeout"], config["max_pool_connections"]) == (7, 32)


def test_other_spellings_of_a_location(served, tmp_path):
    assert len(Images("S3://bucket/few")) == 8
    write(tmp_path / "a b" / "0.png", flat(0))
    assert len(Images((tmp_path / "a b").as_uri())) == 1
    with pytest.raises(ValueError, match="only s3://"):
        Images("simplecache::s3://bucket/few")


def test_a_shard_that_has_changed_its_size_is_not_read_by_its_old_index(served, control):
    shard = control.parent / "changing.tar.gz"
    write(shard, numbered_tar(range(4), "w:gz"))
    reader = TarShards(f"{served[1]}/{shard.name}", class_of)
    write(shard, numbered_tar(range(10, 90), "w:gz"))
    with pytest.raises(OSError, match="may have changed"):
        reader[0]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "TMPDIR"),
        (FileNotFoundError(errno.ENOENT, "No such file", "/token"), "/token"),
        (type("Narrower", (aiohttp.InvalidURL,), {})("http://:x"), "http://:x"),
    ],
)
def test_what_cannot_pass_is_not_tried_again(error, words):
    errors = [error]

    def request():
        raise errors.pop()

    with pytest.raises(ConnectionError, match=words):
        retries.with_retries(request)
