"""One real kernel, driven as a notebook drives it."""

import ast
import os
import sys
import tempfile
import textwrap
from typing import NamedTuple

import psutil
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from tests.support.processes import DEADLINE, all_exit

DATASET = """
    import multiprocessing.resource_tracker, os, pathlib, time, warnings
    import torch, stoker

    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.resource_tracker.ensure_running()  # it stays, and is no test's leak
    OFFSET = 100

    class InACell(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            while index == 20 and os.path.exists("stuck"):
                time.sleep(0.01)
            return index + OFFSET

    def values(batches):
        return [value for batch in batches for value in batch.tolist()]
"""
EPOCH = list(range(100, 132))


class Cell(NamedTuple):
    value: object
    error: str | None
    shown: str


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, source, interrupt_at=None):
        request = self.client.execute(textwrap.dedent(source), stop_on_error=False)
        value, error, shown = None, None, ""
        while True:
            message = self.client.get_iopub_msg(timeout=DEADLINE)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                shown += content["text"]
            elif kind == "display_data":
                shown += content["data"]["text/plain"]
            elif kind == "execute_result":
                value = ast.literal_eval(content["data"]["text/plain"])
            elif kind == "error":
                error = f"{content['ename']}: {content['evalue']}"
            elif content.get("execution_state") == "idle":
                return Cell(value, error, shown)
            if interrupt_at and interrupt_at in shown:
                interrupt_at = None
                self.manager.interrupt_kernel()


@pytest.fixture(scope="module")
def notebook():
    # Socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(transport="ipc", connection_file=f"{folder}/kernel.json")
        manager.ip = f"{folder}/socket"
        launch = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        manager._kernel_spec = KernelSpec(argv=launch, language="python")
        manager.start_kernel(cwd=folder, env={**os.environ, "IPYTHONDIR": folder})
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(DEADLINE)
            notebook = Notebook(manager, client)
            assert notebook.run(DATASET).error is None
            yield notebook
            family = psutil.Process(manager.provisioner.pid).children(recursive=True)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        assert all_exit([process.pid for process in family])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_classes_from_a_cell_reach_workers_and_nothing_is_printed(notebook, start):
    cell = notebook.run(f"""
        loader = stoker.DataLoader(InACell(), 4, num_workers=1, multiprocessing_context={start!r})
        values(loader), loader.stats().workers
    """)
    assert cell == ((EPOCH, 1), None, "")


def test_progress_is_shown_in_the_cell(notebook):
    cell = notebook.run("values(stoker.DataLoader(InACell(), 4, num_workers=2, progress=True))")
    assert (cell.value, cell.error) == (EPOCH, None)
    assert "Epoch" in cell.shown
    assert "Warning" not in cell.shown


@pytest.mark.parametrize("persistent", [False, True])
def test_after_an_interrupt_the_epoch_goes_on_and_so_does_the_next(notebook, persistent):
    stopped = notebook.run(
        f"""
        pathlib.Path("stuck").touch()
        loader = stoker.DataLoader(
            InACell(), 4, num_workers=2, persistent_workers={persistent}, stall_warning=0.5
        )
        batches, before = iter(loader), []
        for batch in batches:
            before.append(batch)
        """,
        interrupt_at="sample 20",
    )
    assert stopped.error.startswith("KeyboardInterrupt")
    going_on = notebook.run("""
        os.remove("stuck")
        loader.stall_warning = 30
        values(before), values(batches), values(loader), loader.stats().restarts
    """)
    notebook.run("loader.close()")
    assert going_on[:2] == ((EPOCH[:20], EPOCH[20:], EPOCH, 0), None)


def test_an_interrupted_loop_leaves_no_workers(notebook):
    stopped = notebook.run(
        """
        for batch in stoker.DataLoader(InACell(), 4, num_workers=2, progress=True):
            workers = [child.pid for child in multiprocessing.active_children()]
            print("stepping", flush=True)
            time.sleep(600)
        """,
        interrupt_at="stepping",
    )
    assert stopped.error.startswith("KeyboardInterrupt")
    workers = notebook.run("workers").value
    assert len(workers) == 2
    assert all_exit(workers)
