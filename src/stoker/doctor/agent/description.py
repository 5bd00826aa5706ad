"""Describes a loader at its first use: its arguments, its code, and what is safe to try on it."""

from __future__ import annotations

import sys
import types
from typing import Any

from torch.utils.data import Subset

from stoker.doctor import locations
from stoker.doctor.records import Frame, Function, LoaderInfo
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.options import AutoWorkers
from stoker.safety import audit, bytecode
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import cursors, thread_safety
from stoker.samplers import ranks
from stoker.system import cores, procfs

_MAX_FUNCTIONS = 200
_WRITING = frozenset(
    {"write", "writelines", "writerow", "write_text", "write_bytes", "imwrite", "tofile", "to_csv"}
    | {"save", "savez", "savez_compressed", "dump", "unlink", "rename", "rmtree", "commit"}
    | {"post", "put", "publish", "upload_file", "put_object", "ack", "incr", "lpop"}
)
_POOLS = {"OpenCV": "/cv2", "OpenMP": "/libgomp"}


def spec_of(loader: Any) -> FetchSpec:
    batched = loader.batch_sampler is not None
    return FetchSpec(
        loader.dataset, loader.collate_fn, loader.worker_init_fn, batched, False, "raise", 0
    )


def describe(loader: Any, name: str, pid: int, site: list[Frame]) -> LoaderInfo:
    options = loader._stoker_options
    spec = spec_of(loader)
    rank = ranks.current()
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
        "on_error": options.on_error,
    }
    length = None
    if not spec.is_iterable:  # len() of an IterableDataset's loader switches on a warning
        with graph.best_effort():
            length = len(loader.batch_sampler if spec.batched else loader.sampler)
    found = LoaderInfo(
        name,
        pid,
        rank.own if rank.total > 1 else None,
        type(dataset).__name__,
        site,
        arguments,
        length,
        cores.available(),
        spec.is_iterable,
        side_effect="its code could not be read",
    )
    with graph.best_effort():
        analysis = DatasetAnalysis(spec)
        found = found._replace(
            splits_itself=analysis.code_names("get_worker_info")
            or not graph.is_users(type(dataset)),
            stateful=_why_stateful(analysis),
            side_effect=_side_effect(analysis),
            shares_handles=thread_safety.shared_handle(analysis) is not None,
            pools=_running_pools() if loader.num_workers else (),
            functions=_functions(analysis),
            needs_workers=_needs_workers(loader) or analysis.code_names("get_worker_info"),
        )
    return found


def _needs_workers(loader: Any) -> bool:
    given = loader.worker_init_fn, loader.timeout, loader.multiprocessing_context
    return any(given) or loader.persistent_workers or loader.prefetch_factor not in (None, 2)


def _why_stateful(analysis: DatasetAnalysis) -> str:
    if (hazard := audit.inspect(analysis, 2, forking=True).hazard) is not None:
        return hazard.problem
    if analysis.spec.is_iterable:
        return ""
    if any(cursors.through_records(analysis)):
        return "__getitem__ takes what is next, whatever its index"
    for use in (use for reader in analysis.datasets for use in reader.usage.uses.values()):
        if bytecode.ADVANCE in use.methods_called:
            return f"reading a sample changes {use.label}"
    return ""


def _side_effect(analysis: DatasetAnalysis) -> str:
    for usage in analysis.usages:
        if calls := sorted(_WRITING.intersection(n for code in usage.codes for n in code.co_names)):
            return f"its code calls {calls[0]}()"
        for use in usage.uses.values():
            if graph.package_of(type(use.value)) == "multiprocessing" and use.methods_called:
                return f"it shares {use.label} with other processes"
    return ""


def _running_pools() -> tuple[str, ...]:
    names = [name for name in _POOLS if name != "OpenCV" or "cv2" in sys.modules]
    loaded = {name: procfs.code_ranges(_POOLS[name]).values() for name in names}
    return tuple(
        name for name, code in loaded.items() if code and procfs.has_native_thread_in(code)
    )


def _functions(analysis: DatasetAnalysis) -> tuple[Function, ...]:
    """Those that surely run come first."""
    codes = [code for usage in analysis.usages for code in usage.codes]
    codes += [node.value.__code__ for node in analysis.of_type(types.FunctionType)]
    found = [
        Function(
            code.co_filename,
            code.co_firstlineno,
            max(line or 0 for *_, line in code.co_lines()),
            code.co_name,
        )
        for code in codes
        if locations.is_users(code.co_filename)
    ]
    return tuple(dict.fromkeys(found))[:_MAX_FUNCTIONS]
