"""The fix to offer for each way in which a dataset does not suit several workers."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from stoker.inspect import graph
from stoker.safety.analysis import AnalysedDataset, DatasetAnalysis
from stoker.safety.usage import AttributeUse
from stoker.system import procfs

BUILD_PER_WORKER = (
    "Build the dataset in each worker, where its threads and handles then live: "
    "DataLoader(stoker.PerWorker(YourDataset, *args), ...)."
)
CONNECT_PER_WORKER = (
    "Open a connection in each worker: in worker_init_fn, or by building the dataset there with "
    "DataLoader(stoker.PerWorker(YourDataset, *args), ...)."
)
SPLIT_THE_STREAM = (
    "Split by worker in __iter__: with info = torch.utils.data.get_worker_info(), take "
    "itertools.islice(records, info.id, None, info.num_workers), or a share of the files."
)
_SAMPLER_SPLITS = "The sampler then splits the records between the workers."
_LMDB_DATA = "data.mdb"
_MAX_PATHS = 10_000
_LMDB_CODE = """\
Read the databases with stoker's reader, which splits them between workers and threads and gives \
each record once:

    from stoker import DataLoader
    from stoker.readers import LmdbShards

    def decode(key, value):
        return value  # do here what {name} does with a record's bytes

    dataset = LmdbShards({location!r}, decode)
    loader = DataLoader(dataset, batch_size={batch_size}, num_workers="auto", threads="auto")
"""


def for_cursor(
    analysis: DatasetAnalysis, dataset: AnalysedDataset, use: AttributeUse, batch_size: int | None
) -> str:
    name = dataset.class_name
    cursor = use.value
    if code := _for_lmdb(analysis, dataset, batch_size):
        return code
    if dataset.is_iterable:
        return f"Open it in {name}.__iter__. {SPLIT_THE_STREAM}"
    if type(cursor).__name__ == "VideoCapture":
        seek = "call set(cv2.CAP_PROP_POS_FRAMES, index) before reading"
        return f"In {name}.__getitem__, {seek}. {_SAMPLER_SPLITS}"
    if graph.is_a(cursor, io.IOBase):
        return (
            f"Note where each record starts in {name}.__init__, and seek(starts[index]) in "
            f"__getitem__ before reading. {_SAMPLER_SPLITS}"
        )
    if graph.is_a(cursor, (int, list, deque)):
        return f"In {name}.__getitem__, read the record at the index instead. {_SAMPLER_SPLITS}"
    return f"Make {name} an IterableDataset that opens its records in __iter__. {SPLIT_THE_STREAM}"


def for_feeder(analysis: DatasetAnalysis, dataset: AnalysedDataset, batch_size: int | None) -> str:
    build = BUILD_PER_WORKER.replace("YourDataset", dataset.class_name)
    if not (dataset.is_iterable or dataset.ignores_key):
        return build
    return _for_lmdb(analysis, dataset, batch_size) or (
        f"{build} Split the records there, as records[info.id::info.num_workers] with "
        "info = torch.utils.data.get_worker_info(), or every copy starts at the first."
    )


def _for_lmdb(analysis: DatasetAnalysis, dataset: AnalysedDataset, batch_size: int | None) -> str:
    """Nothing unless the dataset reads LMDB, and its databases can be found."""
    lmdb: Any = sys.modules.get("lmdb")
    if not hasattr(lmdb, "Environment"):
        return ""
    paths = set(_named_databases(dataset.node.value))
    handles = list(analysis.of_type((lmdb.Environment, lmdb.Transaction, lmdb.Cursor)))
    environments = [node.value for node in handles if type(node.value) is lmdb.Environment]
    for environment in environments:
        with contextlib.suppress(lmdb.Error):  # it is closed
            paths.add(os.path.abspath(environment.path()))
    if handles and not paths:  # a cursor does not tell its database
        opened = (os.path.realpath(procfs.path_of(each)) for each in procfs.open_regular_files())
        paths = {os.path.dirname(path) for path in opened if path.endswith(os.sep + _LMDB_DATA)}
    if not paths:
        return ""
    location: str | list[str] = sorted(paths)
    folder = os.path.dirname(location[0])
    if len(paths) == 1:
        location = location[0]
    elif paths == set(_databases_in(folder)):
        location = folder
    return _LMDB_CODE.format(name=dataset.class_name, location=location, batch_size=batch_size)


def _named_databases(dataset: Any) -> Iterator[str]:
    """Those that its attributes name, as it may open them one at a time."""
    listed: list[str] = []
    folders: list[str] = []
    for value in graph.attributes(dataset).values():
        for item in itertools.islice(
            value if type(value) in (list, tuple) else [value], _MAX_PATHS
        ):
            if not graph.is_a(item, (str, PurePath)) or not item or not os.path.isdir(item):
                break
            path = os.path.abspath(item)
            (listed if _is_database(path) else folders).append(path)
    if len(listed) > 1:
        return iter(listed)
    return itertools.chain(listed, *map(_databases_in, folders))


def _databases_in(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        paths = [entry.path for entry in itertools.islice(entries, _MAX_PATHS) if entry.is_dir()]
        yield from filter(_is_database, paths)


def _is_database(path: str) -> bool:
    return os.path.isfile(os.path.join(path, _LMDB_DATA))
