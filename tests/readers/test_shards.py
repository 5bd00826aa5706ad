import gzip
import io
import mmap
import os
import pickle
import re
import sys
import tarfile
import threading

import lmdb
import pytest

from stoker import DataLoader, StokerWarning
from stoker.readers import LmdbShards, TarShards
from tests.readers.data import class_of, numbered_tar, tar_bytes, value_of, write, write_lmdb
from tests.support.events import eventually
from tests.support.messages import warns_once


def test_folder_and_single_file_databases_are_found_and_left_untouched(tmp_path):
    write_lmdb(tmp_path / "shard10", [4, 5])
    write_lmdb(tmp_path / "shard2", [0, 1])
    write_lmdb(tmp_path / "shard3.db", [2, 3], subdir=False)
    for lock in list(tmp_path.rglob("*lock*")):
        lock.unlink()
    for stray in (".DS_Store", "notes.txt", "._shard.mdb"):
        write(tmp_path / stray, b"junk")
    before = sorted(tmp_path.rglob("*"))
    assert list(LmdbShards(tmp_path)) == [b"%d" % n for n in range(6)]
    assert list(LmdbShards([tmp_path / "shard10", tmp_path / "*.db"], value_of)) == [4, 5, 2, 3]
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "keys", [b"r", "r", re.compile(r"r\d+"), lambda key: key[:1] == b"r", ["r00000", b"r00001"]]
)
def test_keys_filters_out_metadata(tmp_path, keys):
    write_lmdb(tmp_path / "a", [0, 1], extra=[(b"__len__", pickle.dumps(2))])
    assert LmdbShards(tmp_path)[0] == pickle.dumps(2)
    assert list(LmdbShards(tmp_path, value_of, keys)) == [0, 1]


def test_lmdb_mistakes_are_explained(tmp_path):
    path = write_lmdb(tmp_path / "a", [0])
    with pytest.raises(ValueError, match="keys are like b'r00000'"):
        LmdbShards(path, keys="image")
    with pytest.raises(KeyError, match="b'x'"):
        LmdbShards(path, keys=["x"])
    with pytest.raises(ZeroDivisionError) as caught:
        LmdbShards(path, lambda key, value: 1 / int(value))[0]
    assert "key b'r00000'" in caught.value.__notes__[0]
    del caught
    with lmdb.open(str(tmp_path / "b"), max_dbs=2) as environment:
        environment.open_db(b"images")
        with pytest.raises(RuntimeError, match="Close that environment"):
            LmdbShards(tmp_path / "b")
    with pytest.raises(ValueError, match="named databases"):
        LmdbShards(tmp_path / "b")


def zero_a_leaf(data):
    start = data.index(b"r010001000") // mmap.PAGESIZE * mmap.PAGESIZE
    return data[:start] + bytes(mmap.PAGESIZE) + data[start + mmap.PAGESIZE :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x[:12288], "truncated"),
        (lambda x: b"", "empty"),
        (lambda x: x[::-1], "corrupt"),
        (zero_a_leaf, "corrupt"),
    ],
)
def test_a_bad_database_is_an_error_and_no_crash(tmp_path, spoil, cause):
    file = write_lmdb(tmp_path / "a", range(2000)) / "data.mdb"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(OSError, match=rf"a.data\.mdb: .*{cause}"):
        LmdbShards(tmp_path)


def test_a_value_that_crashes_lmdb_is_named_and_can_be_skipped(tmp_path):
    file = write_lmdb(tmp_path / "a", range(3), extra=[(b"r00001", b"1" * 20_000)]) / "data.mdb"
    data = bytearray(file.read_bytes())
    length = data.index(b"r00001") - 8
    data[length : length + 4] = (1 << 24).to_bytes(4, sys.byteorder)
    reader = LmdbShards(write(file, data), value_of)
    with warns_once(rf"(?s)on sample 1\..*a read of {re.escape(str(file))}"):
        (batch,) = DataLoader(reader, 3, num_workers=1, on_error="skip")
    assert batch.tolist() == [0, 2]


def test_two_readers_share_a_database(tmp_path):
    path = write_lmdb(tmp_path / "a", range(3))
    first = LmdbShards(path)
    second = LmdbShards(path)
    assert (first[0], second[1], pickle.loads(pickle.dumps(first))[2]) == (b"0", b"1", b"2")


@pytest.mark.parametrize("shuffle", [None, False, True])
def test_the_next_shard_is_opened_before_it_is_needed(tmp_path, monkeypatch, shuffle):
    for number in range(20):
        write_lmdb(tmp_path / str(number), [number])
    reader = LmdbShards(tmp_path, value_of)
    opened = {}
    open_now = lmdb.open

    def note(path, **options):
        opened[int(os.path.basename(path))] = threading.current_thread()
        return open_now(path, **options)

    monkeypatch.setattr(lmdb, "open", note)
    order = list(range(20) if shuffle is None else reader.sampler(shuffle, window=1))
    for index in order:
        assert index == order[0] or eventually(lambda index=index: index in opened)
        assert reader[index] == index
    assert threading.current_thread() not in [opened[index] for index in order[1:]]


def test_members_are_grouped_as_webdataset_groups_them(tmp_path):
    long = "d.x/" + "é" * 120
    names = ["__meta__/a.txt", "README", "d.x/a.seg.PNG", "d.x/._a.cls", "d.x/a.cls"]
    names += ["d.x/Thumbs.db", f"{long}.txt.gz", "../../escape.txt"]
    path = write(tmp_path / "in/side/a.tar", tar_bytes((name, name.encode()) for name in names))
    url = {"__url__": str(path)}
    assert list(TarShards(path)) == [
        {"__key__": "d.x/a", **url, "seg.png": b"d.x/a.seg.PNG", "cls": b"d.x/a.cls"},
        {"__key__": long, **url, "txt.gz": f"{long}.txt.gz".encode()},
        {"__key__": "../../escape", **url, "txt": b"../../escape.txt"},
    ]
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_patterns_and_compressions(tmp_path):
    for number, mode in enumerate(["w", "w:gz", "w:bz2", "w:xz"]):
        write(tmp_path / f"{number:02}.tar", numbered_tar(range(5 * number, 5 * number + 5), mode))
    for urls in (tmp_path, tmp_path / "{00..03}.tar", tmp_path / "*.tar"):
        reader = TarShards(urls, class_of)
        assert [reader[index] for index in range(19, -1, -1)] == list(range(19, -1, -1))
    assert len(TarShards(f"{tmp_path}/00.tar::{tmp_path}/{{02,03}}.tar")) == 15


def test_blanks_around_and_among_the_names_add_no_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["0.tar", "1.tar", "2.tar", "2.tar "]):
        write(tmp_path / name, numbered_tar([number]))
    for urls in (["0.tar\n", "\n", " 1.tar \r\n", ""], "0.tar::1.tar::", "{0.tar, 1.tar,}\n"):
        assert list(TarShards(urls, class_of)) == [0, 1]
    assert list(TarShards("2.tar ", class_of)) == [3]


def test_gzip_is_entered_anywhere(tmp_path):
    reader = TarShards(write(tmp_path / "a.tgz", numbered_tar(range(1200), "w:gz")), class_of)
    assert [reader[index] for index in (1199, 3, 700, 699, 0)] == [1199, 3, 700, 699, 0]


SAMPLE = 2560
PLAIN = numbered_tar(range(40))
ZIPPED = numbered_tar(range(40), "w:gz")


@pytest.mark.parametrize(
    "data",
    [
        PLAIN[: 30 * SAMPLE + 2000],
        PLAIN[: 30 * SAMPLE + 1024],
        PLAIN[: 30 * SAMPLE] + b"x" * 512 + PLAIN[30 * SAMPLE + 512 :],
        PLAIN[: 30 * SAMPLE + 1024] + bytes(512) + PLAIN[30 * SAMPLE + 1536 :],
        ZIPPED[: len(ZIPPED) * 3 // 4],
    ],
    ids=["in a file", "in a sample", "bad header", "zeroed header", "gzip"],
)
def test_a_damaged_shard_gives_whole_samples_and_then_an_error(tmp_path, data):
    reader = TarShards(write(tmp_path / "bad.tar", data))
    good = [reader[index] for index in range(len(reader) - 1)]
    assert 20 < len(good) <= 30
    assert [(class_of(sample), len(sample["bin"])) for sample in good] == [
        (number, 700) for number in range(len(good))
    ]
    with pytest.raises(OSError, match=rf"record {len(good)}.*bad\.tar.*truncated or corrupt"):
        reader[-1]


def test_a_shard_without_end_blocks_gives_its_last_sample(tmp_path):
    data = PLAIN[: 40 * SAMPLE]
    with pytest.warns(StokerWarning, match=r"open\.tar, lack a tar's end blocks"):
        assert list(TarShards(write(tmp_path / "open.tar", data), class_of)) == list(range(40))
    zipped = write(tmp_path / "open.tgz", gzip.compress(data))
    assert list(TarShards(zipped, class_of)) == list(range(40))


def test_a_failed_checksum_fails_the_whole_shard(tmp_path):
    data = ZIPPED[:9000] + bytes([ZIPPED[9000] ^ 1]) + ZIPPED[9001:]
    with pytest.raises(OSError, match=r"bad\.tgz.*corrupt"):
        TarShards(write(tmp_path / "bad.tgz", data))


def test_badly_made_samples(tmp_path):
    with pytest.raises(OSError, match="two files named"):
        TarShards(write(tmp_path / "a.tar", tar_bytes([("a.cls", b"1"), ("a.cls", b"2")])))[0]
    apart = tar_bytes([("a.cls", b""), ("b.cls", b""), ("a.jpg", b"")])
    with pytest.warns(StokerWarning, match="'a' are not next to one another"):
        TarShards(write(tmp_path / "b.tar", apart))
    file = io.BytesIO()
    link = tarfile.TarInfo("a.jpg")
    link.type = tarfile.LNKTYPE
    link.linkname = "b.jpg"
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(link)
    with pytest.raises(OSError, match="hard link"):
        TarShards(write(tmp_path / "c.tar", file.getvalue()))[0]


def test_an_index_is_only_a_cache(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.tar", numbered_tar([1, 2]))
    assert list(TarShards(path, class_of)) == [1, 2]
    with monkeypatch.context() as patch:
        patch.delattr("stoker.readers.tar.archive.index")
        assert list(TarShards(path, class_of)) == [1, 2]

    before = path.stat()
    write(tmp_path / "new", numbered_tar([3, 4, 5])).replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert list(TarShards(path, class_of)) == [3, 4, 5]

    (stored,) = cache.rglob("*.npz")
    data = stored.read_bytes()
    for damaged in (b"", data[:200], data.replace(b"\0\x0a\0\0", b"\0\x0c\0\0")):
        stored.write_bytes(damaged)
        assert list(TarShards(path, class_of)) == [3, 4, 5]
    monkeypatch.setenv("STOKER_CACHE_DIR", str(path / "impossible"))
    assert list(TarShards(path, class_of)) == [3, 4, 5]
