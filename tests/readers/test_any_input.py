"""Whatever a parser is given, it soon gives the right result or an error that names the cause.

The cases are seeded. STOKER_FUZZ_ROUNDS multiplies their number, for a longer search.
"""

import io
import itertools
import os
import random
import tarfile

import braceexpand
import numpy as np
import pytest

from stoker.readers import TarShards
from stoker.readers.errors import CorruptData
from stoker.readers.images.listing import find_images
from stoker.readers.index_cache import cached
from stoker.readers.tar import archive, braces
from stoker.readers.video.labels import labels_by_video
from tests.readers.data import write

pytestmark = pytest.mark.timeout(20 * int(os.environ.get("STOKER_FUZZ_ROUNDS", "1")))


def rounds(count):
    return map(random.Random, range(count * int(os.environ.get("STOKER_FUZZ_ROUNDS", "1"))))


def saved_somehow(rng, heading, rows):
    """The same table, in one of the forms that people and spreadsheets give it."""
    delimiter = rng.choice(",;\t")
    quote = rng.choice(["", '"'])
    comma = rng.choice([".", "." if delimiter == "," else ","])

    def line(cells):
        texts = (str(x).replace(".", comma) if isinstance(x, float) else x for x in cells)
        return delimiter.join(f"{quote}{text}{quote}" for text in texts)

    step = rng.choice([1, -1])
    lines = [line(cells[::step]) for cells in [heading, *rows]]
    for extra in rng.choices(["", "  ", delimiter, "# checked"], k=rng.randrange(3)):
        lines.insert(rng.randrange(len(lines) + 1), extra)
    title = rng.choice([[], ["Labels of the second run"]])
    text = rng.choice(["\n", "\r\n", "\r"]).join(title + lines + rng.choice([[], [""]]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def some_labels(rng):
    kinds = [range(-3, 2000), [0.5, -1.25, 30.75, 1e-05], ["walk", "sit down", "café", "猫"]]
    return rng.choices(rng.choice(kinds), k=rng.randint(1, 8))


def test_a_table_reads_the_same_however_it_is_saved(tmp_path):
    names = [f"é {number}.png" for number in range(8)]
    paths = [str(write(tmp_path / name, b"")) for name in names]
    file = tmp_path / "labels.csv"
    for rng in rounds(200):
        labels = some_labels(rng)
        write(file, data := saved_somehow(rng, ("frame", "label"), list(enumerate(labels))))
        (found,) = labels_by_video(file, ["v.mp4"], [len(labels)], {})
        assert found.rows.tolist() == labels, data

        rows = list(zip(names, labels, strict=False))
        write(file, data := saved_somehow(rng, ("path", "label"), rows))
        listed, targets, classes, _ = find_images(file)
        assert list(listed) == paths[: len(labels)], data
        assert [classes[x] if classes else x for x in targets.tolist()] == labels, data


SCRAPS = [
    *'\n\n\n\n\n,,,;;\t| "#.-01\r\0\x0b\xa0\u2003\ufeff\\/~',
    *("a.png", "a.png", "label", "frame", "y", "path", "1,5", "2.5", "nan", "1e999", "9" * 20),
    *('""', "sep=;", "walk", "#N/A", "\n0", "\n1", "\n2"),
]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_any_text_gives_labels_or_names_the_file(tmp_path):
    write(tmp_path / "a.png", b"")
    file = tmp_path / "labels.csv"
    outcomes = set()
    readers = [
        lambda: len(labels_by_video(file, ["v.mp4"], [2], {})[0].rows) == 2,
        lambda: len((found := find_images(file)).paths) == len(found.targets) > 0,
    ]
    for rng in rounds(500):
        data = "".join(rng.choices(SCRAPS, k=rng.randrange(12))).encode()
        write(file, rng.randbytes(rng.randrange(9)) if rng.random() < 0.05 else data)
        for read in readers:
            try:
                assert read(), data
                outcomes.add(read)
            except (ValueError, FileNotFoundError) as error:
                assert "labels.csv" in str(error), data
    assert len(outcomes) == 2


@pytest.mark.parametrize("scrap", ["1", " ", '"', "a.png ", "1,", "a"])
def test_a_long_line_takes_no_long_time(tmp_path, scrap):
    file = write(tmp_path / "labels.csv", f"b.png x{scrap * 40_000}y\n{scrap * 40_000}z".encode())
    with pytest.raises((ValueError, FileNotFoundError), match=r"labels\.csv"):
        labels_by_video(file, ["v.mp4"], [3], {})
    with pytest.raises((ValueError, FileNotFoundError), match=r"labels\.csv"):
        find_images(file)


def test_any_pattern_expands_as_the_library_does_or_is_refused(monkeypatch):
    monkeypatch.setattr(braces, "MAX_NAMES", 20)
    scraps = [*"{{}},,a-0", "..", "{1..3}", "{10..01..4}", "{c..a}", "{-2..2..0}", "{a,b}"]
    for rng in rounds(1000):
        pattern = "".join(rng.choices(scraps, k=rng.randrange(8)))
        try:
            found = braces.expand(pattern)
        except ValueError as error:
            assert repr(pattern) in str(error)
            if "pair up" not in str(error):
                assert len(list(braceexpand.braceexpand(pattern))) > 20
        else:
            assert found == list(braceexpand.braceexpand(pattern))
            assert len(found) <= 20


@pytest.mark.parametrize(
    "pattern",
    [
        "{0..99999999999}",
        "{0..999}{0..999}{0..999}",
        "{a,{0..999}{0..999}{0..999}}",
        "{a,b}" * 5000,
        "{0..%s}" % ("9" * 5000),
        "{" * 5000 + "}" * 5000,
    ],
    ids=range(6),
)
def test_an_enormous_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match=r"more than 1,000,000 shards|nested too deeply"):
        TarShards(f"{pattern}.tar")


def archive_of(members, form):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as tar:
        for name, data, extended in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.pax_headers = extended
            tar.addfile(member, io.BytesIO(data))
        return file.getvalue() + bytes(1024)


def samples_in(data):
    """Those before any damage, and whether there was some."""
    found = archive.index(io.BytesIO(data))
    bounds = found["bounds"].tolist()
    samples = []
    try:
        for start, stop in itertools.pairwise(bounds):
            samples.append(archive.parse_sample(data[start:stop], ""))
    except CorruptData:
        return samples, True
    return samples, bool(str(found["fault"]))


MEMBERS = [(f"{key}.{field}", field.encode(), {}) for key in ("a", "b" * 110) for field in "xy"]
NUMBERS = [-1024, -512, -1, 0, 1, 513, 1 << 33, 1 << 62, 1 << 80]


def test_a_cut_or_a_changed_header_is_noticed():
    data = archive_of(MEMBERS, tarfile.GNU_FORMAT)
    whole, is_damaged = samples_in(data)
    assert (len(whole), is_damaged) == (2, False)
    headers = [at for at in range(0, len(data), 512) if data[at + 257 :].startswith(b"ustar")]
    for rng in rounds(200):
        at = rng.choice(headers) + rng.choice([*range(148), *range(156, 512)])
        changed = data[:at] + bytes([data[at] ^ rng.randint(1, 127)]) + data[at + 1 :]
        samples, is_damaged = samples_in(rng.choice([changed, data[: at + 1]]))
        assert is_damaged
        assert samples == whole[: len(samples)]


def test_any_header_with_a_right_checksum_ends_in_samples_or_an_error():
    keys = ["size", "path", "hdrcharset"]
    keys += [f"GNU.sparse.{key}" for key in ("map", "size", "realsize", "major", "minor")]
    outcomes = set()
    for rng in rounds(300):
        values = [*NUMBERS, "x", "0,1", "5,9,0,1", "0,-1", "1", "0"]
        extended = {key: str(rng.choice(values)) for key in rng.sample(keys, rng.randrange(4))}
        form = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
        data = bytearray(archive_of([*MEMBERS, ("c.x", b"1\n0\n1\n", extended), *MEMBERS], form))
        headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
        for at in rng.sample(headers, rng.randrange(3)):
            header = memoryview(data)[at : at + 512]
            header[156] = rng.choice(b"0125LKSxg?")
            header[482] = rng.randrange(2)
            for field in (124, 386, 398, 483):
                if rng.random() < 0.5:
                    number = rng.choice(NUMBERS)
                    header[field : field + 12] = number.to_bytes(12, "big", signed=True)
                    header[field] |= 0x80
            header[148:156] = b" " * 8
            header[148:155] = b"%06o\0" % sum(header)
        samples, is_damaged = samples_in(bytes(data))
        assert all(len(value) <= len(data) for sample in samples for value in sample.values())
        outcomes.add(is_damaged)
    assert outcomes == {False, True}


def test_a_cached_index_is_right_whatever_befalls_its_file(cache):
    def build():
        return {"bounds": np.arange(9000), "fault": np.array("none")}

    cached("test", "a", "1", build)
    (stored,) = cache.rglob("*.npz")
    data = stored.read_bytes()
    spoilt = [data.replace(b"(9000,)", b"(1000,)"), data.replace(b"<i8", b"<i4")]
    for rng in rounds(50):
        at = rng.choice([rng.randrange(200), len(data) - rng.randrange(1, 1000)])
        spoilt.append(data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :]]))
    for each in spoilt:
        stored.write_bytes(each)
        np.testing.assert_equal(cached("test", "a", "1", build), build())
