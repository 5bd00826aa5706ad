"""Scripts with one planted cause each. A script names its verdict, and marks the lines to blame."""

import re
from pathlib import Path

import pytest

from tests.doctor.running import examine, marked, of_kind
from tests.support.processes import linux_only

pytestmark = linux_only

HERE = Path(__file__).parent
SCRIPTS = [*(HERE.parents[1] / "examples" / "doctor").glob("*.py"), *HERE.glob("problems/*.py")]
# These must reach their end, or show a trend.
LONGER = {"video": 20, "silent_hang": 20, "deadlock": 20, "growing_cache": 2, "thread_pool": 2}
LONGER["copied_list"] = 5  # on busy cores, its workers take half of a short watch to start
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
    "video": ("hazard", "after 18 samples"),
}


@pytest.mark.parametrize("script", sorted(SCRIPTS), ids=lambda script: script.stem)
def test_the_verdict_and_the_line_are_the_planted_ones(script, tmp_path):
    (loader,) = examine(script, tmp_path, seconds=LONGER.get(script.stem, 1.2))["loaders"]

    assert loader["verdict"] == re.search(r"Verdict: ([\w-]+)", script.read_text())[1], loader
    if script.stem.startswith("healthy"):
        assert loader["findings"] == []
    for line in marked(script, "cause"):
        first = loader["findings"][0]
        assert (first["file"], first["line"]) == (str(script), line), loader
        assert of_kind(loader, "advice"), loader
    for kind in ("repair", "hazard", "oversubscription"):
        assert set(marked(script, kind)) <= {f["line"] for f in of_kind(loader, kind)}, loader
    if script.stem in SAYS:
        kind, pattern = SAYS[script.stem]
        assert re.search(pattern, of_kind(loader, kind)[0]["message"]), loader


def test_every_verdict_is_planted():
    planted = {re.search(r"Verdict: ([\w-]+)", script.read_text())[1] for script in SCRIPTS}
    assert len(planted) == 8
    assert len(SCRIPTS) >= 12
