"""Scripts with one planted cause each, and their recordings.

A script names its verdict, and marks the lines to blame. Profiling takes seconds, so the tests
analyse a saved recording of each. After a change to a script or to the records, or to check the
profiler itself, `python -m tests.doctor.planted [NAME ...]` runs them, checks them and saves them.
"""

import gzip
import json
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from stoker.doctor import folder, locations
from stoker.doctor.records import Ending, Recording
from tests.doctor.running import marked, of_kind, record, report_of

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SCRIPTS = {
    script.stem: script
    for script in sorted([*ROOT.glob("examples/doctor/*.py"), *HERE.glob("problems/*.py")])
}
# These must reach their end, or show a trend. On busy cores, copied_list's workers start slowly.
SECONDS = {"growing_cache": 2, "thread_pool": 2, "copied_list": 5}
SECONDS |= dict.fromkeys(["video", "silent_hang", "deadlock", "bad_record", "lost_cache"], 20)
SAYS = {
    "cpu_transform": ("transform", "Smooth takes"),
    "opencv_transform": ("transform", "Rescale takes"),
    "thread_pool": ("transform", "Blur takes"),
    "stragglers": ("slow-samples", r"\b17 \("),
    "huge_batches": ("transfer", "96 MiB"),
    "growing_cache": ("memory", "dataset.cache grew"),
    "copied_list": ("advice", "one block that workers share"),
    "deadlock": ("hang", "is deadlocked on sample 37"),
    "waits_for_ever": ("hang", "on sample 37"),
    "repeated_draws": ("repeats", "same random draws"),
    "bad_record": ("error", "JSONDecodeError"),
    "lost_cache": ("cache", "dataset.cache"),
    "video": ("hazard", "after 18 samples"),
}
# A saved recording holds no path of the machine that made it.
FOLDERS = {
    "<stoker>": locations.PACKAGE.rstrip("/"),
    "<site-packages>": str(Path(pytest.__file__).parents[1]),
    "<stdlib>": sysconfig.get_path("stdlib"),
    "<root>": str(ROOT),
}


def planted_verdict(script):
    return re.search(r"Verdict: ([\w-]+)", script.read_text())[1]


def check(script, recording):
    (loader,) = report_of(recording, script)["loaders"]
    assert loader["verdict"] == planted_verdict(script), loader
    if script.stem.startswith("healthy"):
        assert loader["findings"] == []
    for line in marked(script, "cause"):
        first = loader["findings"][0]
        assert (first["file"], first["line"]) == (str(script), line), loader
        assert of_kind(loader, "advice"), loader
    for kind in ("repair", "hazard", "oversubscription", "cache"):
        assert set(marked(script, kind)) <= {f["line"] for f in of_kind(loader, kind)}, loader
    if script.stem in SAYS:
        kind, pattern = SAYS[script.stem]
        assert re.search(pattern, of_kind(loader, kind)[0]["message"]), loader


def profile(script, scratch):
    return record(script, scratch, seconds=SECONDS.get(script.stem, 1.2))


def _file_of(script):
    return HERE / "recordings" / f"{script.stem}.json.gz"


def save(script, recording):
    records = [(type(record).__name__, *record) for record in recording.records]
    text = json.dumps([script.read_text(), recording.ending, records], default=str)
    text = json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 6)))
    for name, path in FOLDERS.items():
        text = text.replace(path, name)
    _file_of(script).write_bytes(gzip.compress(text.encode(), mtime=0))


def load(script):
    text = gzip.decompress(_file_of(script).read_bytes()).decode()
    for name, path in FOLDERS.items():
        text = text.replace(name, json.dumps(path)[1:-1])
    source, ending, records = json.loads(text)
    assert source == script.read_text(), f"run: python -m tests.doctor.planted {script.stem}"
    sources = {str(script): source.splitlines(keepends=True)}
    return Recording([folder.decode(*entry) for entry in records], Ending(*ending), sources)


if __name__ == "__main__":
    for name in sys.argv[1:] or SCRIPTS:
        with tempfile.TemporaryDirectory() as scratch:
            recording = profile(SCRIPTS[name], scratch)
        check(SCRIPTS[name], recording)
        save(SCRIPTS[name], recording)
        print(name, flush=True)
