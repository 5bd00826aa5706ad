"""Errors that name the record and its file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stoker.errors import add_note


class CorruptData(OSError):
    """An error in the bytes, which no retry can mend. Users see it as a plain OSError."""


def cause(error: BaseException) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__


def unreadable(what: str, error: BaseException) -> OSError:
    """Keeps the kinds that callers tell apart, in a form that torch's workers can rebuild."""
    kinds = (FileNotFoundError, PermissionError, IsADirectoryError, ConnectionError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
    return kind(f"Cannot read {what}: {cause(error)}.")


def faults_among(indexes: Sequence[object]) -> dict[int, OSError]:
    """By file: the error that stands in place of its index, or the fault that ended its index."""
    return {
        file: index if isinstance(index, OSError) else CorruptData(fault)
        for file, index in enumerate(indexes)
        if (fault := getattr(index, "fault", "")) or isinstance(index, OSError)
    }


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(what, error) from error


@contextmanager
def users_code(argument: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        add_note(error, f"Raised by `{argument}` on {what}.")
        raise
