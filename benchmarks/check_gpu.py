"""`make check-gpu`: the checks for a real device, then the `gpu` benchmarks, as one table."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch

import stoker
from benchmarks import harness
from benchmarks.__main__ import load, machine
from benchmarks.process import CallError, isolated
from tests.device import checks
from tests.device.simulated import Gpu

MAX_SECONDS = 460  # for everything
MAX_CHECK_SECONDS = 60


def find_devices() -> tuple[list[str], bool]:
    """The CUDA devices' names, and whether there is MPS. It starts CUDA, so run it in a fork."""
    names = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    return names, torch.backends.mps.is_available()


def run_check(check: Callable[[], None], simulated: str | None) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.simplefilter("error", stoker.StokerWarning)
    if simulated is not None:
        gpu = Gpu(simulated)
        if check is checks.decoding_leaves_queued_kernels_alone:
            gpu.install_nvjpeg()
        gpu.install()
    check()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="check a simulated device, and measure on the CPU"
    )
    parser.add_argument("--quick", action="store_true", help="one short run of each benchmark")
    options = parser.parse_args()
    deadline = time.monotonic() + MAX_SECONDS
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        gpus, has_mps = ["a simulated GPU"] * 2, True
    elif sys.platform == "darwin":  # where a fork cannot use Metal
        gpus, has_mps = find_devices()
    else:
        gpus, has_mps = isolated(find_devices)
    if not gpus and not has_mps:
        print(
            f"There is no GPU: torch {torch.__version__} finds no CUDA or MPS device. Check the "
            "driver and the torch build. `make check-gpu CPU=1` runs the same steps on the CPU.",
            file=sys.stderr,
        )
        return 1

    failures = []

    def attempt(name: str, step: Callable[[], object], seconds: float) -> bool:
        try:
            isolated(step, name, max(1, min(seconds, deadline - time.monotonic())))
        except CallError as error:
            failures.append(name)
            print(
                f"| {name} | **failed**: {str(error).removeprefix(f'{name}: ')} | | | |", flush=True
            )
            return False
        return True

    print(f"{gpus[0] if gpus else 'MPS'}, {machine()}\n\n{harness.TABLE_HEADER}", flush=True)
    chosen = [("cuda", check) for check in checks.ON_CUDA if gpus]
    chosen += [("mps", check) for check in checks.ON_MPS if has_mps]
    for kind, check in chosen:
        title = check.__name__.replace("_", " ")
        if check is checks.no_context_is_made_on_another_gpu and len(gpus) < 2:
            print(f"| check | {title} | | | not run: needs two GPUs |", flush=True)
            continue
        step = partial(run_check, check, kind if options.cpu else None)
        if kind == "mps" and not options.cpu:
            step()
        elif not attempt(title, step, MAX_CHECK_SECONDS):
            continue
        print(f"| check | {title} | | | passed |", flush=True)

    rows = load("gpu") if gpus else {}
    for number, (name, row) in enumerate(rows.items()):
        runs = 1 if options.quick else row.runs
        share = (deadline - time.monotonic()) / (len(rows) - number)
        attempt(name, partial(harness.run, name, row, runs, options.quick, False), 1.5 * share)
    print(f"\nFailed: {'; '.join(failures)}." if failures else "\nNo step failed.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
