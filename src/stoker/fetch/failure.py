"""An exception as plain data, so that it can leave its process whatever it holds."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stoker.errors import add_note, text_of
from stoker.samplers import ranks

# Kept in C structures rather than in __dict__. OSError's strerror and filename are left out:
# with them set, str() would show them in place of the report.
_BUILT_IN_FIELDS = ("errno", "code", "name", "path")
_FRAMES_OF_A_RECURSION = 24


class _ClassName(NamedTuple):
    """What finds an exception's class in another process."""

    module: str
    qualname: str
    address: int  # tells apart local classes of one name, in a forked worker


class _Verbatim(str):
    """A string that is its own repr. KeyError would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Failure:
    """An exception as plain data."""

    lineage: tuple[_ClassName, ...]  # the exception's class, then its bases
    summary: str
    report: str
    args: bytes | None = None
    attributes: dict[str, bytes] = field(default_factory=dict)
    cause: Failure | None = None

    @classmethod
    def capture(cls, error: BaseException, where: str, *, with_cause: bool = True) -> Failure:
        kind = type(error)
        limit = _FRAMES_OF_A_RECURSION if isinstance(error, RecursionError) else None
        trace = "".join(traceback.format_exception(error, limit=limit))
        notes = [str(note) for note in getattr(error, "__notes__", ())]
        if sys.version_info < (3, 11):
            trace += "".join(f"{note}\n" for note in notes if note not in trace)
        attributes = {name: getattr(error, name, None) for name in _BUILT_IN_FIELDS}
        attributes = {name: value for name, value in attributes.items() if value is not None}
        attributes.update(vars(error))
        attributes.pop("__notes__", None)
        cause = error.__cause__ if with_cause else None
        return cls(
            lineage=_lineage(kind),
            summary=f"{kind.__name__}: {text_of(error)}",
            report=f"Caught {kind.__name__} {where}.\nOriginal {trace}",
            args=_try_pickle(error.args),
            attributes={
                name: data for name, value in attributes.items() if (data := _try_pickle(value))
            },
            cause=None if cause is None else cls.capture(cause, where, with_cause=False),
        )

    @classmethod
    def from_report(cls, report: str) -> Failure:
        """A RuntimeError for something that raised nothing, such as a crash."""
        return cls(_lineage(RuntimeError), report.partition("\n")[0], report)

    @property
    def description(self) -> str:
        """One line for an exception. For a crash the whole report, as only its stack says why."""
        return self.report if self.report.startswith(self.summary) else self.summary

    def prefixed(self, opening: str) -> Failure:
        return replace(self, report=opening + self.report)

    def rebuild(self) -> BaseException:
        """An exception of the original type that shows the rank and the whole report."""
        return self.prefixed(ranks.label())._rebuild()

    def _rebuild(self) -> BaseException:
        kind = _find_class(self.lineage)
        message = _Verbatim(self.report) if issubclass(kind, KeyError) else self.report
        error = _instantiate(kind, message, self.args)
        for name, data in self.attributes.items():
            with contextlib.suppress(Exception):
                object.__setattr__(error, name, pickle.loads(data))
        if self.report not in text_of(error):
            # A __str__ of the class's own may be built from the arguments.
            with contextlib.suppress(Exception):
                object.__setattr__(error, "args", pickle.loads(self.args or b""))
            add_note(error, self.report)
        if self.cause is not None:
            object.__setattr__(error, "__cause__", self.cause._rebuild())
        return error


def _lineage(kind: type[BaseException]) -> tuple[_ClassName, ...]:
    return tuple(
        _ClassName(base.__module__.replace("__mp_main__", "__main__"), base.__qualname__, id(base))
        for base in kind.__mro__
        if issubclass(base, BaseException)
    )


def _try_pickle(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _exception_classes(root: type[BaseException]) -> Iterator[type[BaseException]]:
    yield root
    for child in type.__subclasses__(root):
        yield from _exception_classes(child)


def _find_class(lineage: tuple[_ClassName, ...]) -> type[BaseException]:
    """The class itself if this process has it, else a namesake on its nearest known base."""
    wanted = lineage[0]
    if wanted.module not in sys.modules:
        with contextlib.suppress(Exception):
            __import__(wanted.module)
    namesakes = [
        kind
        for kind in _exception_classes(BaseException)
        if (kind.__module__, kind.__qualname__) == wanted[:2]
    ]
    if namesakes:
        return next((kind for kind in namesakes if id(kind) == wanted.address), namesakes[-1])
    body = {"__module__": wanted.module, "__qualname__": wanted.qualname}
    return type(wanted.qualname.rpartition(".")[2], (_find_class(lineage[1:]),), body)


def _instantiate(kind: type[BaseException], message: str, args: bytes | None) -> BaseException:
    with contextlib.suppress(Exception):
        return kind(message)
    with contextlib.suppress(Exception):
        if kind.__str__ is not BaseException.__str__ or kind.__module__ == "builtins":
            return kind(*pickle.loads(args or b""))
    for base in kind.__mro__:
        with contextlib.suppress(Exception):
            error: BaseException = vars(base)["__new__"](kind)
            object.__setattr__(error, "args", (message,))
            return error
    return RuntimeError(message)
