"""The `stoker` command, as a user runs it."""

import json
import signal
import sys

import pytest

from stoker.cli import arguments, doctor, main
from tests.doctor.running import command, write
from tests.support.events import eventually
from tests.support.leaks import running
from tests.support.processes import linux_only

pytestmark = linux_only

WHAT_A_SCRIPT_SEES = """
import sys

def fail():
    raise KeyError(input())

print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.flags, sorted(vars()))
fail()
"""


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]], ids=["file", "module"])
def test_a_script_cannot_tell_run_from_python(tmp_path, target):
    write(tmp_path, WHAT_A_SCRIPT_SEES, preamble="")
    rest = "--threads", "3", "-m", "--", "a b", "--help"
    plain = command(tmp_path, *target, *rest, python=["-B"], stdin="typed")
    ours = command(tmp_path, "run", *target, *rest, python=["-B", "-m", "stoker"], stdin="typed")
    assert "KeyError: 'typed'" in plain.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)


def test_run_keeps_the_users_sitecustomize_and_a_death_by_signal(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", "print('theirs', flush=True)", "sitecustomize.py", preamble="")
    write(tmp_path, "import os; os.kill(os.getpid(), 15)", preamble="")
    path = ":".join([str(tmp_path / "site"), *sys.path])
    done = command(tmp_path, "run", "script.py", env={"PYTHONPATH": path})
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "theirs\ntheirs\n")


def test_run_gives_stoker_and_its_flags_to_subclasses_and_spawned_children(tmp_path):
    source = """
        import multiprocessing, os, sys

        os.environ["OMP_NUM_THREADS"] = "1"
        import torch

        class Mine(torch.utils.data.DataLoader):
            pass

        def show():
            loader = Mine(range(4), 2)
            list(loader)
            print(loader.stats().batches, loader.threads, torch.get_num_threads())

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=show)
            child.start()
            child.join()
            show()
            sys.exit(5)
    """
    done = command(tmp_path, "run", "--threads", "3", write(tmp_path, source, preamble=""))
    assert (done.returncode, done.stdout, done.stderr) == (5, "2 3 1\n" * 2, "")


def test_doctor_writes_every_report_and_lets_the_script_clean_up(tmp_path):
    source = """
        class Slow(Dataset):
            def __len__(self):
                return 100_000

            def __getitem__(self, index):
                time.sleep(0.005)
                return index

        try:
            for _ in DataLoader(Slow(), 8, num_workers=1):
                pass
        finally:
            print("cleaned up")
    """
    files = "--json", "r.json", "--html", "r.html", "--trace", "r.trace"
    done = command(
        tmp_path, "doctor", "--seconds", "1.2", "--no-trials", *files, write(tmp_path, source)
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("cleaned up\n")
    assert "Verdict: io." in done.stdout
    assert "\x1b" not in done.stdout
    (loader,) = json.loads((tmp_path / "r.json").read_text())["loaders"]
    assert (loader["verdict"], loader["wait_fraction"] > 0.5) == ("io", True)
    assert "worker 0" in (tmp_path / "r.html").read_text()
    events = json.loads((tmp_path / "r.trace").read_text())["traceEvents"]
    assert {"wait", "load"} <= {event["name"] for event in events}


def test_doctor_reports_on_each_rank_of_torchrun(tmp_path):
    source = """
        class Uneven(Dataset):
            def __len__(self):
                return 100_000

            def __getitem__(self, index):
                time.sleep(0.02 if os.environ["RANK"] == "1" else 0)
                return index

        torch.distributed.init_process_group("gloo")
        for _ in DataLoader(Uneven(), 4):
            torch.distributed.barrier()
    """
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    flags = "--seconds", "1", "--setup-seconds", "50", "--no-trials", "--json", "r.json"
    local = "--local-addr=127.0.0.1"
    done = command(tmp_path, "doctor", *flags, *torchrun, local, write(tmp_path, source))
    assert done.returncode == 0, done.stdout + done.stderr
    loaders = json.loads((tmp_path / "r.json").read_text())["loaders"]
    assert [(each["rank"], each["verdict"]) for each in loaders] == [
        (0, "not-bottleneck"),
        (1, "io"),
    ]


def test_doctor_fails_with_its_script_and_notices_a_misplaced_flag(tmp_path):
    write(tmp_path, "{}['absent']\n", preamble="")
    done = command(tmp_path, "doctor", "script.py", "--json", "r.json")
    assert done.returncode == 1
    assert "failed with exit status 1" in done.stdout
    assert "--json came after the script's name" in done.stdout


STUBBORN = """
import os, signal, time

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    with open("new", "w") as file:
        print(os.getpid(), file=file)
    os.rename("new", "daemon")
time.sleep(100)
"""


@pytest.mark.parametrize("ending", ["deadline", "interrupt"])
def test_doctor_ends_a_stubborn_script_and_its_daemon(tmp_path, ending):
    def interrupt(process):
        assert eventually((tmp_path / "daemon").exists)
        process.send_signal(signal.SIGTERM)

    script = write(tmp_path, STUBBORN, preamble="")
    setup, during = ("1.5", None) if ending == "deadline" else ("50", interrupt)
    flags = "--setup-seconds", setup, "--json", "r.json"
    done = command(tmp_path, "doctor", *flags, script, during=during)
    assert done.returncode == 1
    assert "made no DataLoader" in done.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["outcome"] == ("stopped" if ending == "deadline" else "interrupted")
    assert report["loaders"] == []
    assert not running(int((tmp_path / "daemon").read_text()))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["run", "absent.py"], "cannot find the script 'absent.py'"),
        (["doctor", "absent.py"], "cannot find the script 'absent.py'"),
        (["doctor", "--json", "no/r.json", "script.py"], "there is no folder 'no'"),
        (["doctor", "--html", ".", "script.py"], "is a folder"),
        (["doctor", "--json", "script.py", "script.py"], "would overwrite the script"),
        (["doctor", "--json", "other.py", "script.py"], "is Python code"),
        (["doctor", "--json", "r", "--html", "r", "script.py"], "overwrite the file of --json"),
    ],
)
def test_a_mistake_is_named_before_the_script_runs(tmp_path, monkeypatch, capsys, given, message):
    monkeypatch.chdir(tmp_path)
    script = write(tmp_path, "open('ran', 'w')", preamble="")
    assert main(given) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--threads", "0"), ("--num-workers", "many"), ("--seconds", "nan"), ("--memory-limit", "4Q")],
)
def test_a_bad_value_is_refused_by_name(capsys, flag, value):
    with pytest.raises(SystemExit, match="2"):
        arguments.parse(["doctor", flag, value, "script.py"])
    assert f"argument {flag}: must be" in capsys.readouterr().err


@pytest.mark.parametrize(("rank", "name"), [("0", "r.json"), ("1", "r.rank1.json")])
def test_a_doctor_for_each_rank_writes_files_of_its_own(tmp_path, monkeypatch, rank, name):
    monkeypatch.setenv("RANK", rank)
    options = arguments.parse(["doctor", "--json", str(tmp_path / "r.json"), "script.py"])
    assert doctor._outputs(options) == {"json": tmp_path / name}


def test_flags_become_the_loaders_arguments():
    flags = (
        "--num-workers auto --memory-limit 1.5G --on-error skip --progress --no-audit"
        " script.py --threads 2"
    )
    assert arguments.loader_defaults(arguments.parse(["run", *flags.split()])) == {
        "num_workers": "auto",
        "memory_limit": 3 << 29,
        "on_error": "skip",
        "progress": True,
        "audit": False,
    }
