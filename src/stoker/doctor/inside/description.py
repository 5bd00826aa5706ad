"""Describes a loader at its first use: its arguments, its code, and what is safe to try on it."""

from __future__ import annotations

import sys
import types
from typing import Any

from torch.utils.data import Subset

from stoker.doctor import places
from stoker.doctor.records import Frame, Function, Loader
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.options import AutoWorkers
from stoker.safety import audit, bytecode
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import cursors, thread_safety
from stoker.samplers import ranks
from stoker.system import cores, procfs

_MOST_FUNCTIONS = 200
_WRITING = frozenset(
    {"write", "writelines", "writerow", "write_text", "write_bytes", "imwrite", "tofile", "to_csv"}
    | {"save", "savez", "savez_compressed", "dump", "unlink", "rename", "rmtree", "commit"}
    | {"post", "put", "publish", "upload_file", "put_object", "ack", "incr", "lpop"}
)
_POOLS = {"OpenCV": "/cv2", "OpenMP": "/libgomp"}


def job_of(loader: Any) -> FetchSpec:
    batched = loader.batch_sampler is not None
    return FetchSpec(
        loader.dataset, loader.collate_fn, loader.worker_init_fn, batched, False, "raise", 0
    )


def describe(loader: Any, name: str, pid: int, site: list[Frame]) -> Loader:
    options, job, rank = loader._options, job_of(loader), ranks.current()
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    arguments = {
        "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        "num_workers": int(loader.num_workers),
        "auto_workers": isinstance(loader.num_workers, AutoWorkers),
        "persistent_workers": bool(loader.persistent_workers),
        "prefetch_factor": loader.prefetch_factor,
        "schedule": options.schedule,
        "threads": options.threads,
        "executor": options.executor,
    }
    length = None
    if not job.is_iterable:  # len() of a loader of a stream switches on a warning
        with graph.best_effort():
            length = len(loader.batch_sampler if job.batched else loader.sampler)
    found = Loader(
        name,
        pid,
        rank.own if rank.total > 1 else None,
        type(dataset).__name__,
        site,
        arguments,
        length,
        cores.available(),
        job.is_iterable,
        side_effect="its code could not be read",
    )
    with graph.best_effort():
        scene = DatasetAnalysis(job)
        found = found._replace(
            splits_itself=scene.code_names("get_worker_info") or not graph.is_users(type(dataset)),
            stateful=_why_stateful(scene),
            side_effect=_side_effect(scene),
            shares_handles=thread_safety.shared_handle(scene) is not None,
            pools=_running_pools() if loader.num_workers else (),
            functions=_functions(scene),
            needs_workers=_needs_workers(loader) or scene.code_names("get_worker_info"),
        )
    return found


def _needs_workers(loader: Any) -> bool:
    given = loader.worker_init_fn, loader.timeout, loader.multiprocessing_context
    return any(given) or loader.persistent_workers or loader.prefetch_factor not in (None, 2)


def _why_stateful(scene: DatasetAnalysis) -> str:
    if (hazard := audit.inspect(scene.spec, 2, forking=True).hazard) is not None:
        return hazard.problem
    if scene.spec.is_iterable:
        return ""
    if cursors.steps_through_something(scene):
        return "__getitem__ takes what is next, whatever its index"
    for touch in (touch for reader in scene.datasets for touch in reader.trace.uses.values()):
        if bytecode.ADVANCE in touch.methods_called:
            return f"reading a sample changes {touch.label}"
    return ""


def _side_effect(scene: DatasetAnalysis) -> str:
    for trace in scene.traces:
        if calls := sorted(_WRITING.intersection(n for code in trace.codes for n in code.co_names)):
            return f"its code calls {calls[0]}()"
        for touch in trace.uses.values():
            if graph.package_of(type(touch.value)) == "multiprocessing" and touch.methods_called:
                return f"it shares {touch.label} with other processes"
    return ""


def _running_pools() -> tuple[str, ...]:
    names = [name for name in _POOLS if name != "OpenCV" or "cv2" in sys.modules]
    loaded = {name: procfs.code_ranges(_POOLS[name]).values() for name in names}
    return tuple(
        name for name, code in loaded.items() if code and procfs.has_native_thread_in(code)
    )


def _functions(scene: DatasetAnalysis) -> tuple[Function, ...]:
    """Those that surely run come first."""
    codes = [code for trace in scene.traces for code in trace.codes]
    codes += [node.value.__code__ for node in scene.of_type(types.FunctionType)]
    found = [
        Function(
            code.co_filename,
            code.co_firstlineno,
            max(line or 0 for *_, line in code.co_lines()),
            code.co_name,
        )
        for code in codes
        if places.is_users(code.co_filename)
    ]
    return tuple(dict.fromkeys(found))[:_MOST_FUNCTIONS]
