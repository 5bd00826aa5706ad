"""The user's own call of DataLoader, with other arguments."""

from __future__ import annotations

import ast
import json
from typing import Any

from stoker.doctor.analysis.subject import Subject

_POSITIONAL = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"),
    *("collate_fn", "pin_memory", "drop_last", "timeout"),
)
_WIDTH = 88


def with_arguments(subject: Subject, changes: dict[str, Any]) -> str:
    site = subject.site
    lines = subject.recording.sources.get(site.file, []) if site else []
    found = _find("".join(lines), site.line) if site else None
    values = {name: _literal(value) for name, value in changes.items()}
    if found is None:
        return _for_an_unseen_call(values)
    lead, call = found
    callee = ast.unparse(call.func)
    if _name(call) == "DataLoader":
        callee, header = "DataLoader", "from stoker import DataLoader"
    else:
        header = "import stoker\n\nstoker.install()  # at the top of the script"
    arguments = _arguments(call, values, "".join(lines))
    statement = f"{lead}{callee}({', '.join(arguments)})"
    if len(statement) > _WIDTH:
        statement = "".join([f"{lead}{callee}(\n", *(f"    {each},\n" for each in arguments), ")"])
    body = ":\n    ..." if lead.startswith("for ") else ""
    return f"{header}\n\n{statement}{body}"


def _literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _for_an_unseen_call(values: dict[str, str]) -> str:
    """A framework, or a function that takes no such arguments, has made the loader."""
    torchs = ("persistent_workers", "prefetch_factor", "timeout")
    ours = ", ".join(f"{name}={value}" for name, value in values.items() if name not in torchs)
    lines = ["import stoker", "", f"stoker.install({ours})  # before the loader is made"]
    lines += [
        f"# and where its arguments are given: {name}={values[name]}"
        for name in torchs
        if name in values
    ]
    return "\n".join(lines)


def _find(source: str, line: int) -> tuple[str, ast.Call] | None:
    """The call on that line, and the assignment, `for` or `return` that leads up to it."""
    nodes = _nodes(source)
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call)
        and node.lineno <= line <= (node.end_lineno or 0)
        and ast.unparse(node.func).endswith(("DataLoader", "DataLoader.__init__", ").__init__"))
    ]
    if not calls:
        return None
    call = max(calls, key=lambda node: node.lineno)
    for node in nodes:
        if isinstance(node, ast.Return) and node.value is call:
            return "return ", call
        if isinstance(node, ast.For) and node.iter is call:
            return f"for {ast.get_source_segment(source, node.target)} in ", call
        if isinstance(node, ast.Assign) and node.value is call:
            return "".join(f"{ast.unparse(target)} = " for target in node.targets), call
    return "", call


def _arguments(call: ast.Call, values: dict[str, str], source: str) -> list[str]:
    def text(node: ast.expr) -> str:
        written = ast.get_source_segment(source, node)
        return written if written and "\n" not in written else ast.unparse(node)

    left = dict(values)
    by_place = _name(call) == "DataLoader"
    arguments = []
    for place, argument in enumerate(call.args):
        by_place = by_place and not isinstance(argument, ast.Starred) and place < len(_POSITIONAL)
        arguments.append(
            left.pop(_POSITIONAL[place], text(argument)) if by_place else text(argument)
        )
    for keyword in call.keywords:
        if keyword.arg is not None:
            arguments.append(f"{keyword.arg}={left.pop(keyword.arg, text(keyword.value))}")
    added = [f"{name}={value}" for name, value in left.items()]
    spread = [text(keyword.value) for keyword in call.keywords if keyword.arg is None]
    if spread and added:  # it may hold the same names, which a call refuses
        *others, last = spread
        return [
            *arguments,
            *(f"**{each}" for each in others),
            f"**dict({last}, {', '.join(added)})",
        ]
    return [*arguments, *added, *(f"**{each}" for each in spread)]


def arguments_of(subject: Subject) -> str:
    """What the script passes to its dataset's class, if that can be found."""
    for file in dict.fromkeys(frame.file for frame in reversed(subject.loader.site)):
        source = "".join(subject.recording.sources.get(file, []))
        for node in _nodes(source):
            if isinstance(node, ast.Call) and _name(node) == subject.loader.dataset:
                return ", ".join(_arguments(node, {}, source))
    return "*arguments"


def _nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
