"""Judge results against their targets and lay them out as Markdown."""

from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.report import table, verdict
from benchmarks.tuned.results import Result
from benchmarks.tuned.workloads import WORKLOADS


def details(result: Result) -> str:
    baseline = result.baseline.rate
    rows = [
        [
            *(entry.library, entry.settings),
            *(f"{entry.rate:,.0f}", f"{min(entry.rates):,.0f}-{max(entry.rates):,.0f}"),
            f"{entry.rate / baseline:.2f}x",
            f"{median(entry.first_batches) * 1000:,.0f}",
            f"{median(entry.unevenness):.2f}x",
        ]
        for entry in (result.baseline, *result.peers, result.subject)
    ]
    limit = f"{result.limit:,.0f}", "", f"{result.limit / baseline:.2f}x"
    rows.append(["limit", result.limit_basis, *limit, "", ""])
    header = ["Loader", "Settings", "Samples/s", "Spread", "Relative"]
    if WORKLOADS[result.name].targets.most_unevenness:
        header += ["First batch, ms", "Longest later wait / mean"]
    rows = [row[: len(header)] for row in rows]
    sections = [table(f"`{result.name}`: {result.title}.", header, rows)]
    if result.notes:
        sections.append("\n".join(f"- {note}" for note in result.notes))
    return "\n\n".join(sections)


def summary(results: Sequence[Result]) -> str:
    rows = [[f"`{result.name}`", *row] for result in results for row in _judge(result)]
    return table("stoker's targets.", ["Workload", "Measure", "Result", "Target", "Met"], rows)


def _judge(result: Result) -> Iterator[list[str]]:
    targets = WORKLOADS[result.name].targets
    baseline, subject = result.baseline, result.subject
    name = "the best fixed setting" if baseline.library == subject.library else baseline.library
    if targets.over_baseline:
        yield _at_least(f"rate over {name}", subject.rate / baseline.rate, targets.over_baseline)
    if targets.over_peers and result.peers:
        best = max(result.peers, key=lambda peer: peer.rate)
        measure = f"rate over the best peer, {best.library}"
        yield _at_least(measure, subject.rate / best.rate, targets.over_peers)
    if targets.first_batch_sooner:
        sooner = median(baseline.first_batches) / median(subject.first_batches)
        yield _at_least(f"first batch sooner than {name}", sooner, targets.first_batch_sooner)
    if most := targets.most_unevenness:
        ratio = median(subject.unevenness)
        measure = "longest later wait over the mean"
        yield [measure, f"{ratio:.2f}x", f"at most {most:g}x", verdict(ratio <= most)]


def _at_least(measure: str, ratio: float, least: float) -> list[str]:
    return [measure, f"{ratio:.2f}x", f"{least:g}x", verdict(ratio >= least)]
