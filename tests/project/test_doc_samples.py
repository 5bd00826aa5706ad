"""Every Python sample in the docs runs.

A page's samples run as one script, in a folder with the files that they name, after `PRELUDE`.
"""

import io
import os
import re
import runpy
import sqlite3
import warnings
from contextlib import closing

import pytest

from tests.project.test_docs import DOCUMENTS
from tests.support.processes import isolated

PRELUDE = """
import torch, stoker
dataset = [(torch.full((3, 8, 8), float(index)), index % 2) for index in range(96)]
"""
ELSEWHERE = ("frameworks.md", "ray.md")  # tests/frameworks and tests/cluster run these


def samples(document):
    return re.findall(r"(?ms)^```python\n(.*?)^```", document.read_text(encoding="utf-8"))


def make_files(folder):
    lmdb, images = pytest.importorskip("lmdb"), pytest.importorskip("PIL.Image")
    jpeg = io.BytesIO()
    images.new("RGB", (64, 48), "teal").save(jpeg, "JPEG")
    for name in ("cats", "dogs"):
        (folder / "train" / name).mkdir(parents=True)
        (folder / "train" / name / "1.jpg").write_bytes(jpeg.getvalue())
    (folder / "shards").mkdir()
    with lmdb.open(str(folder / "shards" / "0")) as shard, shard.begin(write=True) as writing:
        writing.put(b"image-0", jpeg.getvalue())
    with closing(sqlite3.connect(folder / "rows.db")) as database:
        database.executescript("create table rows (value); insert into rows values (1), (2);")


def run_in(folder):
    os.chdir(folder)
    os.environ["STOKER_CACHE_DIR"] = str(folder / "cache")
    warnings.simplefilter("ignore", ResourceWarning)
    runpy.run_path("page.py", run_name="__main__")


PAGES = [page for page in DOCUMENTS if samples(page) and page.name not in ELSEWHERE]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_samples(page, tmp_path):
    make_files(tmp_path)
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, *samples(page)]))
    isolated(run_in, tmp_path)
