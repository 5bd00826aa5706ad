"""Every Python sample in the docs runs.

A page's samples run as one script, in a folder with the files that they name, after `PRELUDE`.
The pages in `SEPARATE` hold whole programs instead, which get an interpreter each.
"""

import importlib.util
import io
import os
import re
import runpy
import sqlite3
import warnings
from contextlib import closing

import pytest

from tests.project.test_docs import DOCUMENTS
from tests.support.processes import isolated, run_script

PRELUDE = """
import torch, stoker
dataset = [(torch.full((3, 8, 8), float(index)), index % 2) for index in range(96)]
"""
SEPARATE = ("frameworks.md",)
ELSEWHERE = ("ray.md",)  # tests/cluster runs it on its cluster
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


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


PAGES = [page for page in DOCUMENTS if samples(page) and page.name not in SEPARATE + ELSEWHERE]
PROGRAMS = [sample for page in DOCUMENTS if page.name in SEPARATE for sample in samples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_samples(page, tmp_path):
    make_files(tmp_path)
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, *samples(page)]))
    isolated(run_in, tmp_path)


@pytest.mark.parametrize("number", range(len(PROGRAMS)))
def test_a_whole_program(number, tmp_path):
    for package in re.findall(r"(?m)^(?:from|import) (\w+)", PROGRAMS[number]):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    try:
        run_script(tmp_path, PROGRAMS[number], env=QUIET)
    except AssertionError as error:
        if "couldn't connect to" not in str(error):
            raise
        pytest.skip("its model cannot be downloaded")
