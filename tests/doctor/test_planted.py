"""The doctor finds the cause that each of the planted scripts has."""

import os
import typing

import pytest

from stoker.doctor import locations
from stoker.doctor.agent import stacks
from stoker.doctor.report import Verdict
from tests.doctor import planted
from tests.doctor.planted import SCRIPTS
from tests.support.processes import linux_only

pytestmark = linux_only


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_recording_gives_the_planted_verdict_and_line(name):
    planted.check(SCRIPTS[name], planted.load(SCRIPTS[name]))


@pytest.mark.parametrize("name", ["deadlock", "video", "lost_cache", "cpu_transform"])
def test_so_does_a_live_run(name, tmp_path):
    planted.check(SCRIPTS[name], planted.profile(SCRIPTS[name], tmp_path))


def test_every_verdict_is_planted():
    assert set(map(planted.planted_verdict, SCRIPTS.values())) == set(typing.get_args(Verdict))


def test_the_files_by_which_frames_are_told_apart_exist():
    paths = (*locations.LOADER_PARTS, *stacks.COPYING_PARTS)
    assert [path for path in paths if not os.path.exists(path)] == []
