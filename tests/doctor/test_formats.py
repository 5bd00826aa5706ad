"""Each format shows the report, and keeps the user's strings as text."""

import io
import itertools
import json
import shutil

import pytest

from stoker.doctor.formats import data, page, terminal, trace
from stoker.doctor.records import Note, ResourceSample
from tests.doctor.loops import NAME, SOURCE, Loop

ODD = "</style></title><img src=x onerror=\"document.title='ran'\">&amp;[bold red]:smile:[/]"
CONTROLS = "\x1b[2J\x1b]0;title\x07\u202e\udcff"


@pytest.fixture(scope="module")
def report():
    source = SOURCE.replace("fetch(index)", f"fetch({ODD!r})  # {CONTROLS}")
    loop = Loop(2, file=f"/project/{ODD}{CONTROLS}.py", source=source, dataset=ODD)
    loop.epoch(slow=lambda index: 0.3 * (index % 70 == 30), collate=0.002, start=0.05)
    loop.add(Note(NAME, 1000, "error", f"Sample {ODD} was skipped{CONTROLS}", []))
    loop.add(
        *(ResourceSample(NAME, loop.pids[0], 0, 1000.1 + n / 10, 1, n << 20, 1) for n in range(9))
    )
    return loop.report()


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_colours_but_none_of_the_users_escapes(report, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.delenv("NO_COLOR", raising=False)
    terminal.show(report, screen := Screen())
    shown = screen.getvalue()
    assert "\x1b[1;33mVerdict: stragglers.\x1b[0m" in shown
    assert f"Sample {ODD} was skipped\\x1b[2J\\x1b]0;title\\x07\\u202e\\udcff" in shown
    assert not any(part in shown for part in ("\x1b[2J", "\x1b]", "\x07", "\u202e"))


def test_a_pipe_gets_plain_unwrapped_text_in_its_own_encoding(report, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(report, "notes", ["naïve"])
    terminal.show(report, pipe := io.TextIOWrapper(io.BytesIO(), "ascii"))
    shown = pipe.buffer.getvalue().decode()
    assert "\x1b" not in shown
    assert "na\\xefve" in shown
    assert report.loaders[0].summary in shown


def test_json_keeps_strings_exactly(report):
    (loader,) = json.loads(data.render(report).encode())["loaders"]
    assert (loader["verdict"], loader["dataset"]) == ("stragglers", ODD)
    assert loader["findings"][0]["file"] == f"/project/{ODD}{CONTROLS}.py"


def test_the_slices_of_each_track_in_the_trace_nest(report):
    events = json.loads(trace.render(report).encode())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert names == ["loop", "worker 0", "worker 1"]
    slices = [event for event in events if event["ph"] == "X"]
    assert sum(event["name"] == "slow" for event in slices) == 5
    assert sum(event["name"] == "load" for event in slices) == 40
    for first, second in itertools.combinations(slices, 2):
        if first["tid"] == second["tid"]:
            ends = [event["ts"] + event["dur"] for event in (first, second)]
            assert second["ts"] >= ends[0] or ends[1] <= ends[0]


def test_the_page_of_a_long_run_stays_small():
    assert (
        page.render(Loop().epoch(3200, sample=0.0001, step=0.0001).report()).count("<rect") < 8000
    )


@pytest.fixture
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "no-sandbox", "disable-background-networking", "window-size=1200,900"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


def test_the_page_draws_zooms_and_fetches_nothing_in_a_browser(report, browser, tmp_path):
    def widths(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getBBox().width)"
        return browser.execute_script(script, selector)

    (tmp_path / "report.html").write_text(page.render(report), encoding="utf-8")
    browser.get((tmp_path / "report.html").as_uri())

    assert browser.find_element("css selector", ".verdict").text == "stragglers"
    assert f"Sample {ODD} was skipped" in browser.find_element("tag name", "body").text
    assert browser.title.startswith(f"stoker doctor: /project/{ODD}")
    assert browser.find_elements("css selector", "img, script") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []
    lanes = browser.find_elements("css selector", ".lane")
    assert [lane.text for lane in lanes] == ["loop", "worker 0", "worker 1"]
    assert min(widths(".waits rect")) > 1
    assert min(widths(".memory polyline")) > 1
    slow = widths(".timeline .slow")
    assert len(slow) == 5
    assert min(slow) > 100
    browser.find_element("css selector", "input[value='4']").click()
    assert widths(".timeline .slow")[0] > 4 * slow[0]
