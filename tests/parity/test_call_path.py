"""A steady batch passes through few classes, so that its way can be read."""

import sys

import pytest

from stoker import DataLoader
from stoker.errors import is_own_file
from tests.support.datasets import Computed, labelled_image

MAX_CLASSES = 15


@pytest.mark.parametrize("workers", [0, 2])
def test_the_classes_whose_methods_run_in_the_training_process(workers):
    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and is_own_file(code.co_filename) and code.co_varnames[:1] == ("self",):
            seen[-1].add(type(frame.f_locals["self"]).__name__)

    iterator, seen = iter(DataLoader(Computed(labelled_image, 400), 4, num_workers=workers)), []
    for step in range(90):
        seen.append(set())
        sys.setprofile(note if step >= 50 else None)
        next(iterator)
        sys.setprofile(None)
    typical = sorted(seen[50:], key=len)[20]
    assert 0 < len(typical) <= MAX_CLASSES, sorted(typical)
