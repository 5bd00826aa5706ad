"""Loose checks on what the loader says: facts must be there, wording is free."""

import contextlib
import inspect
import re
import warnings
from pathlib import Path

from stoker import StokerWarning


@contextlib.contextmanager
def stoker_warnings(then=None):
    """Collect the text of StokerWarnings, from any thread; call `then(texts)` after each."""
    texts = []
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message, category, *args, **kwargs):
            if not issubclass(category, StokerWarning):
                show_other(message, category, *args, **kwargs)
                return
            texts.append(str(message))
            if then:
                then(texts)

        warnings.simplefilter("always", StokerWarning)
        warnings.showwarning = show
        yield texts


@contextlib.contextmanager
def stall_reports(flag):
    """Collect the reports of a stalled sample, and set `flag` at the first.

    A busy machine can stall a worker's start-up too, and those reports are left out.
    """
    reports = []

    def note(texts):
        if "during start-up" not in texts[-1]:
            reports.append(texts[-1])
            flag.set()

    with stoker_warnings(then=note):
        yield reports


@contextlib.contextmanager
def warns_once(*patterns):
    with stoker_warnings() as texts:
        yield
    assert len(texts) == 1, texts
    assert_mentions(texts[0], *patterns)


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def assert_mentions(message, *patterns):
    """Each pattern is a regular expression, or a number that is more than a line number."""
    text = message if isinstance(message, str) else text_of(message)
    for pattern in patterns:
        if isinstance(pattern, int):
            pattern = rf"(?<!line )\b{pattern}\b"
        assert re.search(pattern, text, re.IGNORECASE), f"no {pattern!r} in:\n{text}"


def last_line_of(function):
    """A pattern for the file and line of the function's last statement."""
    lines, first = inspect.getsourcelines(function)
    name = re.escape(Path(inspect.getfile(function)).name)
    return rf"{name}\W+(line )?{first + len(lines) - 1}\b"
