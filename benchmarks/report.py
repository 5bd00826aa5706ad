"""Judge measurements against their targets and lay them out as Markdown."""

import platform
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.loaders import BASELINE, SUBJECT
from benchmarks.memory import ALL_EPOCHS, EARLY_EPOCHS
from benchmarks.speed import Speed
from benchmarks.workloads import Case

FIRST_BATCH_ALLOWANCE = 0.05
FLAT_ALLOWANCE = 0.05
PACKAGES = (
    "stoker",
    "torch",
    "torchvision",
    "numpy",
    "pillow",
    "opencv-python",
    "opencv-python-headless",
)

Speeds = Mapping[Case, Mapping[str, Speed]]
Peaks = Mapping[Case, Mapping[str, Mapping[int, int]]]


def setting(packages: Sequence[str] = PACKAGES) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"- Hardware: {_processor()}, {usable_cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()} {platform.release()}\n"
        f"- Versions: {', '.join(versions)}"
    )


def speed_table(speeds: Speeds, runs: int) -> str:
    rows = []
    for case, by_loader in speeds.items():
        workload, baseline, subject = case.workload, by_loader[BASELINE], by_loader[SUBJECT]
        speedups = subject.speedups_over(baseline)
        speedup = statistics.median(speedups)
        same_batches = subject.checksums == baseline.checksums
        rows.append(
            [
                f"`{workload.name}`: {workload.title}; batch {workload.batch_size}",
                case.workers,
                f"{baseline.rate:,.0f}",
                f"{subject.rate:,.0f}",
                f"{speedup:.2f}x",
                f"{min(speedups):.2f}-{max(speedups):.2f}",
                f"{workload.target:g}x",
                verdict(speedup >= workload.target) if same_batches else "**batches differ**",
            ]
        )
    return table(
        f"Samples per second; median of {runs} alternating run{'s' if runs > 1 else ''}.",
        ["Workload", "Workers", BASELINE, SUBJECT, "Speed-up", "Spread", "Target", "Met"],
        rows,
    )


def first_batch_table(speeds: Speeds) -> str:
    rows = []
    for case, by_loader in speeds.items():
        baseline, subject = by_loader[BASELINE], by_loader[SUBJECT]
        row = [f"`{case.workload.name}`", case.workers]
        for theirs, ours in (
            (baseline.cold_first_batch, subject.cold_first_batch),
            (baseline.later_first_batch, subject.later_first_batch),
        ):
            met = ours <= theirs + FIRST_BATCH_ALLOWANCE
            row += [f"{theirs * 1000:,.1f}", f"{ours * 1000:,.1f}", verdict(met)]
        rows.append(row)
    return table(
        "Milliseconds to the first batch, from a new loader (cold) and in later epochs. "
        f"Target: at most {BASELINE}'s plus {FIRST_BATCH_ALLOWANCE * 1000:.0f}.",
        [
            *("Workload", "Workers"),
            *(f"{BASELINE}, cold", f"{SUBJECT}, cold", "Met"),
            *(f"{BASELINE}, later", f"{SUBJECT}, later", "Met"),
        ],
        rows,
    )


def memory_table(peaks: Peaks) -> str:
    rows = []
    for case, by_loader in peaks.items():
        theirs, ours = _early_peak(by_loader[BASELINE]), _early_peak(by_loader[SUBJECT])
        early, last = by_loader[SUBJECT][EARLY_EPOCHS], by_loader[SUBJECT][ALL_EPOCHS]
        rows.append(
            [
                *(f"`{case.workload.name}`", case.workers),
                *(_mebibytes(theirs), _mebibytes(ours), verdict(ours <= theirs)),
                *(_mebibytes(early), _mebibytes(last)),
                verdict(last <= ours * (1 + FLAT_ALLOWANCE)),
            ]
        )
    return table(
        "Peak memory of all processes in MiB (PSS plus shared buffers), over the first "
        f"{EARLY_EPOCHS} epochs and in single epochs. Targets: at most {BASELINE}'s, and at most "
        f"{FLAT_ALLOWANCE:.0%} above that early peak in epoch {ALL_EPOCHS}.",
        [
            *("Workload", "Workers", BASELINE, SUBJECT, "Met"),
            *(f"{SUBJECT}, epoch {EARLY_EPOCHS}", f"{SUBJECT}, epoch {ALL_EPOCHS}", "Flat"),
        ],
        rows,
    )


def _early_peak(by_epoch: Mapping[int, int]) -> int:
    return max(peak for epoch, peak in by_epoch.items() if epoch <= EARLY_EPOCHS)


def table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    alignment = ["---", "---", *["---:"] * (len(header) - 2)]
    lines = (f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))
    return "\n".join([caption, "", *lines])


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f}"


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cores() -> int | None:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
