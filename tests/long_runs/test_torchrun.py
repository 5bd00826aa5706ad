"""`stoker run --uneven-ranks` under torchrun, with DDP, Hugging Face streams and WebDataset."""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.messages import assert_mentions

pytestmark = pytest.mark.timeout(300)  # each rank imports torch and a large library, twice

SCRIPT = Path(__file__).with_name("ddp_script.py")


def write_shards(folder, sizes):
    """Each shard's batches of 2."""
    shards = [range(100 * shard, 100 * shard + size) for shard, size in enumerate(sizes)]
    for shard, numbers in enumerate(shards):
        lines = [json.dumps({"number": number}) for number in numbers]
        (folder / f"{shard}.jsonl").write_text("\n".join(lines))
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = len(str(number))
                archive.addfile(member, io.BytesIO(str(number).encode()))
    return [[[first, first + 1] for first in numbers[::2]] for numbers in shards]


def torchrun(folder, ranks, flags, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "stoker", "run", *flags, SCRIPT, *arguments]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    settings["OMP_NUM_THREADS"] = "1"
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=110
    )


def results(folder, ranks, policy, *arguments):
    done = torchrun(folder, ranks, ["--uneven-ranks", policy], *arguments)
    assert done.returncode == 0 and "stoker" not in done.stderr.lower(), done.stderr
    return [json.loads((folder / f"result-{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("library", "policy", "sizes", "workers"),
    [
        ("datasets", "stop", (20, 8, 12), 0),
        ("datasets", "repeat", (6, 20), 1),
        ("webdataset", "stop", (20, 12), 1),
        ("webdataset", "repeat", (20, 8, 12), 0),
    ],
)
def test_even_epochs_and_their_resume(library, policy, sizes, workers, tmp_path):
    shards = write_shards(tmp_path, sizes)
    length = (min if policy == "stop" else max)(map(len, shards))
    arguments = tmp_path, len(sizes), policy, library, f"--workers={workers}"
    whole = results(*arguments, f"--save-after={length - 2}")
    for own, result, resumed in zip(shards, whole, results(*arguments, "--resume"), strict=True):
        epoch = list(itertools.islice(itertools.cycle(own), length))
        assert result["epochs"] == [epoch, epoch]
        assert resumed["epochs"] == [epoch[-2:], epoch]
        counted = result["stats"]["samples_dropped"] - result["stats"]["samples_repeated"]
        assert counted == 4 * (len(own) - length)


def test_the_hang_is_explained(tmp_path):
    write_shards(tmp_path, (20, 8, 20))
    torchrun(tmp_path, 3, ["--stall-warning=2"], "webdataset")
    warning = json.loads(next(tmp_path.glob("warning-[02].json")).read_text())
    assert_mentions(warning, "rank 1 ended after 4 batches", "ranks 0, 2 went on")


def test_a_rank_with_no_shard(tmp_path):
    write_shards(tmp_path, (20, 8))
    assert [one["epochs"] for one in results(tmp_path, 3, "stop", "webdataset")] == [[[], []]] * 3
    done = torchrun(tmp_path, 3, ["--uneven-ranks=repeat"], "webdataset")
    assert done.returncode != 0
    assert_mentions(done.stderr, "nothing to repeat", "fewer shards than ranks", "rank 2")
