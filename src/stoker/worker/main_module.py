"""Whether a spawned worker may import the user's script again, and what it then finds there."""

from __future__ import annotations

import ast
import sys
import threading
from multiprocessing import spawn
from pathlib import Path
from typing import NamedTuple

importing = False  # true in a worker while it runs the script's top level


class MainModule(NamedTuple):
    """The user's script, as a spawned worker may import it."""

    how: dict[str, str]  # for multiprocessing.spawn.prepare
    definitions: frozenset[str]  # classes and functions that importing it defines

    def load(self) -> None:
        global importing
        importing = True
        try:
            spawn.prepare(self.how)
        finally:
            importing = False


def describe() -> MainModule | None:
    """None for a notebook, a package's __main__, or a script that would train again."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    name = getattr(main.__spec__, "name", None)
    if path is None or (name or "").rpartition(".")[2] == "__main__":
        return None
    try:
        tree = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    guards = [statement for statement in tree.body if _is_guard(statement)]
    line = _running_line(vars(main))
    if not any(line is None or g.lineno <= line <= (g.end_lineno or 0) for g in guards):
        return None
    outside = _defined_in([statement for statement in tree.body if statement not in guards])
    how = {"init_main_from_name": name} if name else {"init_main_from_path": path}
    return MainModule(how, frozenset(outside - _defined_in(guards)))


def _is_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If):
        return False
    test = ast.unparse(statement.test)
    return "__name__ == '__main__'" in test or "'__main__' == __name__" in test


def _defined_in(statements: list[ast.stmt]) -> set[str]:
    names = set()
    for statement in statements:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(statement.name)
        else:
            inner = [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.stmt)]
            names |= _defined_in(inner)
    return names


def _running_line(namespace: dict[str, object]) -> int | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            return frame.f_lineno
        frame = frame.f_back
    return None
