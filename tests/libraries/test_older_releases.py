"""The tests of Accelerate and Lightning, under each release in releases.txt."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASES = (HERE / "releases.txt").read_text().split()
# It keeps no state, and fails by itself to skip into a map-style dataset that it dispatches.
LEFT_OUT = {
    "accelerate==0.33.0": "state or torchdatas or hooks_that or (dispatch_batches and map)",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("release", RELEASES)
def test_an_older_release(release):
    package, version = release.split("==")
    folder = Path(sys.prefix, "releases", release)
    assert (folder / f"{package}-{version}.dist-info").is_dir(), "run `make test-libraries`"
    choice = ["-k", f"not ({LEFT_OUT[release]})"] if release in LEFT_OUT else []
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"tests/frameworks/test_{package}.py", *choice],
        cwd=HERE.parents[1],
        env={**os.environ, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
