"""Draw the results that `python -m benchmarks tuned --json FILE` saved."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Results = dict[str, dict[str, float]]  # by row, each bar's rate over the first's

COLUMNS = 4
BASELINE_COLOUR, PEER_COLOUR, SUBJECT_COLOUR, LIMIT_COLOUR = "#999", "#7ba3c9", "#d9531e", "#555"
# A limit further out than this, relative to the longest bar, would squash the bars.
LIMIT_REACH = 2.2


def load(paths: Sequence[Path]) -> Results:
    """A later file's figure replaces an earlier one's. Sweeps have no torch to be relative to."""
    results: Results = {}
    for path in paths:
        for figure in json.loads(path.read_text())["figures"]:
            group, _, name = figure["row"].partition("/")
            library, _, baseline = figure["measure"].partition(" / ")
            if group == "tuned" and baseline and not name.startswith("auto-"):
                bars = results.setdefault(name, {baseline: 1.0})
                bars[library] = statistics.median(figure["values"])
    return results


def draw(results: Results) -> Figure:
    columns = min(COLUMNS, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(max(2.4 * columns, 4.8), 1.7 * rows + 0.3), layout="constrained")
    figure.suptitle("Samples per second relative to the first bar; each peer at its best")
    for place, (name, ratios) in enumerate(results.items(), 1):
        _draw_panel(figure.add_subplot(rows, columns, place), name, ratios)
    return figure


def _draw_panel(axes: Axes, name: str, by_library: dict[str, float]) -> None:
    entries = [library for library in by_library if library != "limit"]
    ratios = [by_library[library] for library in entries]
    colours = [BASELINE_COLOUR, *[PEER_COLOUR] * (len(entries) - 2), SUBJECT_COLOUR]
    bars = axes.barh(entries, ratios, 0.7, color=colours)
    axes.bar_label(bars, [_times(ratio) for ratio in ratios], padding=3)

    limit = by_library["limit"]
    drawn = min(limit, LIMIT_REACH * max(ratios))
    bar = axes.barh(["limit"], [drawn], 0.7, fill=False, edgecolor=LIMIT_COLOUR, linewidth=0.7)
    axes.bar_label(bar, [_times(limit)], padding=3, color=LIMIT_COLOUR)
    if drawn < limit:
        axes.annotate("not to scale", (drawn / 2, len(entries)), ha="center", va="center", size=7)

    axes.set_title(name, loc="left", weight="bold")
    axes.set(xlim=(0, 1.3 * max(drawn, *ratios)), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json")
    parser.add_argument("out", type=Path, metavar="OUT.svg", help="or OUT.png")
    arguments = parser.parse_args()
    if arguments.out.suffix not in (".svg", ".png"):
        parser.error("the last argument is the chart, and must end in .svg or .png")
    try:
        results = load(arguments.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read the results: {error}")
    if not results:
        parser.error("the results hold no row with torch or the plain loop in it")
    # A fixed salt and no date, so that the same results give the same file.
    style = {"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "stoker"}
    with matplotlib.rc_context(style):
        draw(results).savefig(arguments.out, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
