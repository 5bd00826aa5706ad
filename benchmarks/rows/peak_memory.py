"""Peak memory on the workloads of `drop_in`, as `benchmarks.memory` reads it.

The loop pauses halfway through each epoch, so that even the shortest is seen with its workers.
Peaks are compared over the first 3 epochs. stoker then goes on to epoch 20, whose peak should be at
most 5% above the highest of those 3.
"""

from functools import partial

from benchmarks import memory
from benchmarks.harness import Bench, row
from benchmarks.process import Process
from benchmarks.rows.drop_in import WORKLOADS, Training, Workload

EARLY_EPOCHS = 3
LAST_EPOCH = 20
PAUSE_SECONDS = 0.1


def peak_memory(workload: Workload, bench: Bench) -> None:
    if not memory.AVAILABLE:
        bench.note("Not run: memory is measured on Linux only.")
        return

    def peaks(loader: str, persistent: bool, epochs: int) -> list[float]:
        trainings: list[Training] = []

        def answer(is_ready: bool) -> None:
            if is_ready:
                trainings[0](PAUSE_SECONDS)
            else:
                trainings.append(Training(workload, loader, bench.folder, persistent))

        with Process(loader, answer) as process:
            process.call(False)
            meter = memory.MemoryMeter(process.pid)
            return [meter.peak_during_call(process, True) for _ in range(epochs)]

    workload.write_files(bench.folder)
    for persistent in workload.persistence(bench):
        case = "persistent: " * persistent
        theirs = max(peaks("torch", persistent, EARLY_EPOCHS))
        ours = peaks("stoker", persistent, EARLY_EPOCHS + 1 if bench.quick else LAST_EPOCH)
        early = max(ours[:EARLY_EPOCHS])
        bench.report(f"{case}torch, peak MiB", [theirs])
        bench.report(f"{case}stoker, peak MiB", [early], at_most=round(theirs))
        bench.report(f"{case}epoch {len(ours)} over that peak", [ours[-1] / early], at_most=1.05)


for name, workload in WORKLOADS.items():
    row(name, workload.title)(partial(peak_memory, workload))
