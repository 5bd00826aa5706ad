"""A process that runs a Ray cluster of two nodes on loopback, and the tests that need it."""

import contextlib
import functools
import inspect
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import psutil

from tests.support.events import eventually
from tests.support.leaks import running

ROOT = Path(__file__).parents[2]
DEADLINE = 100
# A node that refuses connections is then given up in a second, not in twenty.
HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}

cluster = None


def environment(folder):
    """With these, Ray neither reports usage nor looks for a route out to learn its address."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "disabled",
        "RAY_worker_niceness": "0",  # or they would starve on a busy machine
        "RAY_TMPDIR": str(folder),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def processes_of(folder):
    """Ray's processes, also those that have lost their parent or changed their title."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(path.path.startswith(str(folder)) for path in process.open_files()):
                found.append(process)
    return [process for process in found if running(process.pid)]


def add_node(cpus, **options):
    # A node that found a TPU would ask a metadata service about it.
    options |= {"num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}
    return cluster.add_node(num_cpus=cpus, include_dashboard=False, no_monitor=True, **options)


def serve(connection):
    global cluster
    import ray.cluster_utils

    # With no dashboard and no usage reports, that server would still ask metadata services.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.cluster_utils.Cluster(enable_token_auth=False)
        add_node(1, _system_config=HEALTH_CHECKS)
    try:
        add_node(2)
        ray.init(cluster.address)
        while (request := connection.recv()) is not None:
            module, name, arguments = request
            try:
                __import__(module)
                getattr(sys.modules[module], name).__wrapped__(**arguments)
            except BaseException:
                connection.send(traceback.format_exc())
            else:
                connection.send(None)
    finally:
        ray.shutdown()
        # A raylet's agents take seconds to notice that it is gone.
        started = psutil.Process().children(recursive=True)
        for node in cluster.list_all_nodes()[::-1]:
            node.kill_all_processes(check_alive=False, wait=True)
        for process in started:
            with contextlib.suppress(psutil.Error):
                if "agent" in " ".join(process.cmdline()).lower():
                    process.kill()


def on_cluster(test):
    """Runs the test in the driver. Its arguments travel there as pickles."""

    @functools.wraps(test)
    def send(driver, **arguments):
        assert not driver.poll(), "an earlier test has hung"
        driver.send((test.__module__, test.__name__, arguments))
        assert driver.poll(DEADLINE), f"{test.__name__} hangs"
        failure = driver.recv()
        assert failure is None, failure

    own = inspect.Parameter("driver", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    send.__signature__ = inspect.Signature([own, *inspect.signature(test).parameters.values()])
    return send


def living_actors():
    import ray

    return [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]


def cluster_becomes_empty():
    import ray

    def is_empty():
        cpus = ray.available_resources().get("CPU"), ray.cluster_resources()["CPU"]
        return not living_actors() and cpus[0] == cpus[1]

    return eventually(is_empty)
