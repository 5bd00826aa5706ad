"""The user's own call of DataLoader, with other arguments."""

from __future__ import annotations

import ast
import json
import re
from typing import Any

from stoker.doctor import locations
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.report import Location

_POSITIONAL = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"),
    *("collate_fn", "pin_memory", "drop_last", "timeout"),
)
_WIDTH = 88


class Code(str):
    """An argument's value that is source code, and so is written without quotes."""


def listed(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in changes.items())


def with_arguments(history: LoaderHistory, changes: dict[str, Any], before: str = "") -> str:
    """`before` is code that the new arguments need."""
    source = _source(history, history.site)
    found = _own_call(history)
    values = {name: _literal(value) for name, value in changes.items()}
    if found is None:
        return _for_an_unseen_call(values)
    lead, call = found
    callee = ast.unparse(call.func)
    if _name(call) == "DataLoader":
        callee = "DataLoader"
        header = "from stoker import DataLoader"
    else:
        header = "import stoker\n\nstoker.install()  # at the top of the script"
    arguments = _arguments(call, values, source)
    statement = f"{lead}{callee}({', '.join(arguments)})"
    if len(statement) > _WIDTH:
        statement = "".join([f"{lead}{callee}(\n", *(f"    {each},\n" for each in arguments), ")"])
    body = ":\n    ..." if lead.startswith("for ") else ""
    gap = "\n\n\n" if "def " in before else "\n\n"
    return f"{before}{gap * bool(before)}{header}\n\n{statement}{body}"


def dataset_of(history: LoaderHistory) -> str:
    """What the script gives its loader, if the call can be found and rewritten."""
    if (found := _own_call(history)) is None:
        return ""
    call = found[1]
    given = [each.value for each in call.keywords if each.arg == "dataset"]
    given += call.args[:1] if _takes_positionals(call) else []
    return ast.unparse(given[0]) if given and not isinstance(given[0], ast.Starred) else ""


def around_dataset(history: LoaderHistory, wrapped: str, before: str) -> str:
    """`wrapped` is an expression of `source`, which stands for the script's dataset."""
    if not (dataset := dataset_of(history)):
        return f"{before}\n\n\nsource = dataset\ndataset = {wrapped}"
    if dataset.isidentifier():
        wrapped = re.sub(r"\bsource\b", dataset, wrapped)
    else:
        before += f"\n\n{chr(10) * ('def ' in before)}source = {dataset}"
    return with_arguments(history, {"dataset": Code(wrapped)}, before)


def call_at(history: LoaderHistory, location: Location | None, name: str) -> str:
    """The whole of a call that begins on that line."""
    source = _source(history, location)
    for node in _nodes(source):
        if (
            location
            and isinstance(node, ast.Call)
            and (_name(node), node.lineno) == (name, location.line)
        ):
            return ast.unparse(node)
    return ""


def per_worker(history: LoaderHistory) -> str:
    """The script's own construction of its dataset, handed to PerWorker."""
    name = history.loader.dataset
    for file in dict.fromkeys(frame.file for frame in reversed(history.loader.site)):
        source = "".join(history.recording.sources.get(file, []))
        nodes = _nodes(source)
        for node in nodes:
            if isinstance(node, ast.Call) and _name(node) == name:
                arguments = ", ".join([ast.unparse(node.func), *_arguments(node, {}, source)])
                made = f"stoker.PerWorker({arguments})"
                if lead := _lead(nodes, node, source):
                    return f"import stoker\n\n{lead}{made}"
                if dataset_of(history) == ast.unparse(node):
                    return with_arguments(history, {"dataset": Code(made)}, "import stoker")
                return f"import stoker\n\n{made}  # in place of {name}(...)"
    return f"import stoker\n\ndataset = stoker.PerWorker({name}, *arguments)"


def _source(history: LoaderHistory, location: Location | None) -> str:
    return "".join(history.recording.sources.get(location.file, [])) if location else ""


def _own_call(history: LoaderHistory) -> tuple[str, ast.Call] | None:
    frame = locations.innermost_of_user(history.loader.site)
    return frame and _find(_source(history, history.site), frame.line, frame.column)


def _literal(value: Any) -> str:
    if isinstance(value, Code):
        return str(value)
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


def _find(source: str, line: int, column: int | None) -> tuple[str, ast.Call] | None:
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
    call = max(calls, key=lambda node: (node.lineno, node.col_offset == column))
    return _lead(nodes, call, source), call


def _lead(nodes: list[ast.AST], call: ast.Call, source: str) -> str:
    for node in nodes:
        if isinstance(node, ast.Return) and node.value is call:
            return "return "
        if isinstance(node, ast.For) and node.iter is call:
            return f"for {ast.get_source_segment(source, node.target)} in "
        if isinstance(node, ast.AnnAssign) and node.value is call:
            return f"{ast.unparse(node.target)} = "
        if isinstance(node, ast.Assign):
            names = node.targets[0]
            values = node.value
            if values is call:
                return "".join(f"{ast.unparse(target)} = " for target in node.targets)
            if isinstance(names, ast.Tuple) and isinstance(values, ast.Tuple):
                for name, value in zip(names.elts, values.elts, strict=False):
                    if value is call:
                        return f"{ast.unparse(name)} = "
    return ""


def _takes_positionals(call: ast.Call) -> bool:
    """Whether its arguments are in the order of torch's."""
    return _name(call) == "DataLoader" or ast.unparse(call.func).endswith(").__init__")


def _arguments(call: ast.Call, values: dict[str, str], source: str) -> list[str]:
    def text(node: ast.expr) -> str:
        written = ast.get_source_segment(source, node)
        return written if written and "\n" not in written else ast.unparse(node)

    left = dict(values)
    positional = _takes_positionals(call)
    arguments = []
    for position, argument in enumerate(call.args):
        positional = (
            positional and not isinstance(argument, ast.Starred) and position < len(_POSITIONAL)
        )
        arguments.append(
            left.pop(_POSITIONAL[position], text(argument)) if positional else text(argument)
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


def _nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
