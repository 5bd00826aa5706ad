"""Each program in docs/frameworks.md runs, in an interpreter of its own."""

import importlib.util
import re

import pytest

from tests.project.test_doc_samples import samples
from tests.project.test_docs import ROOT
from tests.support.processes import run_script

PROGRAMS = samples(ROOT / "docs" / "frameworks.md")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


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
