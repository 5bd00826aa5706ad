"""The report in colour for a terminal, and plain for anything else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.padding import Padding
from rich.syntax import Syntax
from rich.text import Text

from stoker.doctor.formats import text
from stoker.doctor.report import Finding, LoaderReport, Location, Report

_COLOURS = {
    "not-bottleneck": "green",
    **dict.fromkeys(("crash", "wrong-data", "hang", "memory"), "red"),
}
_BAR = 30

Line = tuple[int, Text | Syntax]  # with its indent


def show(report: Report, stream: TextIO) -> None:
    console = Console(file=stream, force_terminal=stream.isatty(), markup=False, highlight=False)
    encoding = stream.encoding or "utf-8"
    for indent, line in _lines(report, in_colour=console.is_terminal):
        if isinstance(line, Text):
            line.plain = line.plain.encode(encoding, "backslashreplace").decode(encoding)
        if console.is_terminal:
            console.print(Padding(line, (0, 0, 0, indent), expand=False) if indent else line)
        else:  # unwrapped, so that paths and code can be searched for and copied
            shown = line.plain if isinstance(line, Text) else line.code
            shown = shown.encode(encoding, "backslashreplace").decode(encoding)
            for part in shown.split("\n"):
                print(f"{' ' * indent}{part}".rstrip(), file=stream)
    stream.flush()


def _text(value: object, style: str = "", *, keep: str = "\n") -> Text:
    # The style goes on a span: a text's own would spread to whatever is added to it.
    return Text.assemble((text.visible(value, keep=keep), style), overflow="fold")


def _lines(report: Report, *, in_colour: bool) -> Iterator[Line]:
    yield 0, Text()
    yield 0, _text(f"stoker doctor: {report.script}", "bold", keep="")
    for note in report.notes:
        yield 0, _text(note, "red" if report.failed else "dim")
    for loader in report.loaders:
        yield from _loader(loader, in_colour=in_colour)


def _loader(loader: LoaderReport, *, in_colour: bool) -> Iterator[Line]:
    colour = _COLOURS.get(loader.verdict, "yellow")
    yield 0, Text()
    yield 0, _text(f"Verdict: {loader.verdict}.", f"bold {colour}") + _text(f" {loader.summary}")
    if in_colour:
        waiting = round(_BAR * loader.wait_fraction)
        bar = Text.assemble((" " * waiting, f"on {colour}"), (" " * (_BAR - waiting), "on grey30"))
        yield 2, bar + Text(f" {loader.wait_fraction:.0%} waiting")
    yield 2, _text(text.origin(loader), keep="")
    yield 2, _text(text.figures(loader), "dim")
    for heading, findings in text.sections(loader):
        yield 0, Text()
        yield 2, Text(heading, "bold")
        for finding in findings:
            yield from _finding(finding)


def _finding(finding: Finding) -> Iterator[Line]:
    gain = text.gain(finding)
    yield 4, _text(f"{gain}. " if gain else "", "bold green") + _text(finding.message)
    if finding.location is not None:
        yield 6, _place(finding.location, "")
    for caller in finding.callers:
        yield 6, _place(caller, "from ")
    if finding.code:
        code = text.visible(finding.code, keep="\n\t")
        yield 0, Text()
        yield 6, Syntax(code, "python", theme="ansi_dark", word_wrap=True)
        yield 0, Text()


def _place(location: Location, lead: str) -> Text:
    where = _text(f"{lead}{location}", "dim" if lead else "cyan", keep="")
    return where + _text(f": {location.source}" if location.source else "", keep="")
