"""A checkpoint as the dict that users store: a version, and JSON text with a checksum.

The keys below are the format. They stay as they are, whatever the fields come to be called.
"""

from __future__ import annotations

import copy
import hashlib
import json
import pickle
from collections.abc import Mapping
from typing import Any

from stoker.checkpoint import json_codec
from stoker.checkpoint.state import Checkpoint, LoaderSignature, SamplerPosition, SamplerStartState
from stoker.errors import show
from stoker.fetch import rng_state
from stoker.fetch.iterable import StreamPosition, StreamSnapshot
from stoker.fetch.stateful import SavedState
from stoker.samplers.resharding import ShardPlan
from stoker.transport import packing
from stoker.worker.state import WorkerState

VERSION = 1
_ENTRIES = ("version", "epoch", "batches", "position", "objects")
_AFTERWARDS = "The loader is unchanged."

# For each type, from a stored key to the field that it fills.
_KEYS: dict[type, dict[str, str]] = {
    Checkpoint: {
        "shape": "signature",
        "epoch": "epoch",
        "batches": "batches",
        "opening": "sampler_start",
        "within": "mid_epoch",
        "base_seed": "base_seed",
        "draws": "rng_states",
        "origins": "initial_seeds",
        "dataset_generators": "dataset_generators",
        "workers": "workers",
        "loadings": "worker_states",
        "turn": "next_worker",
        "had_the_last": "had_last_batch",
        "repeating": "is_repeating",
        "peeks": "peeks",
        "unsaved": "unsaved",
    },
    LoaderSignature: {
        "is_stream": "is_iterable",
        "length": "length",
        "subset": "subset",
        "sampler": "sampler",
        "sampler_length": "sampler_length",
        "batch_size": "batch_size",
        "drop_last": "drop_last",
        "by_sample": "by_sample",
        "workers": "workers",
        "rank": "rank",
        "ranks": "ranks",
    },
    SamplerStartState: {
        "epochs": "counters",
        "states": "state_dicts",
        "draws": "rng_states",
        "orders": "shuffled_lists",
    },
    SamplerPosition: {
        "first_draws": "first_rng_states",
        "first_keys": "first_digest",
        "pulled": "pulled",
        "given": "requested",
        "ended": "ended",
        "next_place": "next_offset",
        "pending": "pending",
        "anchor": "snapshot",
        "deal": "shard_plan",
    },
    ShardPlan: {
        "seed": "seed",
        "epoch": "epoch",
        "offset": "offset",
        "ranks": "ranks",
        "settings": "settings",
        "hands": "shards",
    },
}
_NESTED = {
    "shape": LoaderSignature,
    "opening": SamplerStartState,
    "within": SamplerPosition,
    "deal": ShardPlan,
}
_LEFT_OUT_IF_EMPTY = ("repeating", "peeks", "unsaved")


def serialize(checkpoint: Checkpoint) -> dict[str, Any]:
    encoder = json_codec.Encoder()
    text = json.dumps(encoder.encode(_store(checkpoint)), separators=(",", ":"))
    # With its checksum in one entry, as torch.distributed.checkpoint takes each from another rank.
    position = f"{_checksum(text)} {text}"
    return {**_shown(checkpoint), "position": position, "objects": copy.deepcopy(encoder.objects)}


def _shown(checkpoint: Checkpoint) -> dict[str, int]:
    """What users may read."""
    epoch = checkpoint.epoch - checkpoint.peeks
    if checkpoint.had_last_batch:
        return {"version": VERSION, "epoch": epoch + 1, "batches": 0}
    return {"version": VERSION, "epoch": epoch, "batches": checkpoint.batches}


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def deserialize(stored: Any) -> Checkpoint:
    """Keys that it does not know are ignored: frameworks add their own."""
    if not isinstance(stored, Mapping):
        raise ValueError(
            f"load_state_dict() takes the dict that state_dict() gave, but got {show(stored)}."
        )
    version = stored.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This state has format version {version}, from a newer stoker: this one reads up to "
            f"version {VERSION}. Upgrade stoker. {_AFTERWARDS}"
        )
    if missing := [name for name in _ENTRIES if name not in stored]:
        raise ValueError(
            "This state is damaged, or not from a stoker.DataLoader's state_dict(): it lacks "
            f"{', '.join(map(repr, missing))}. {_AFTERWARDS}"
        )
    position = stored["position"]
    objects = stored["objects"]
    checksum, _, text = position.partition(" ") if type(position) is str else ("", "", "")
    try:
        if checksum != _checksum(text) or type(objects) is not list:
            raise ValueError("its checksum does not match")
        checkpoint: Checkpoint = _restore(
            Checkpoint, json_codec.decode(json.loads(text), copy.deepcopy(objects))
        )
        for name, value in _shown(checkpoint).items():
            if type(stored[name]) is not int or stored[name] != value:
                raise ValueError(f"its {name!r} has been changed")
    except Exception as error:
        raise ValueError(
            f"This state is damaged, or cannot be read here: {error}. Use an earlier checkpoint. "
            + _AFTERWARDS
        ) from error
    return checkpoint


def _store(value: Any) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for key, name in _KEYS[type(value)].items():
        field = getattr(value, name)
        if key == "loadings":
            stored[key] = list(map(_store_worker, field))
        elif key in _NESTED and field is not None:
            stored[key] = _store(field)
        elif field or key not in _LEFT_OUT_IF_EMPTY:
            stored[key] = field
    return stored


def _restore(kind: type, stored: dict[str, Any]) -> Any:
    fields = {}
    for key, field in stored.items():
        if key == "loadings":
            field = list(map(_restore_worker, field))
        elif key in _NESTED and (field is not None or key in ("shape", "opening")):
            field = _restore(_NESTED[key], field)
        fields[_KEYS[kind][key]] = field
    return kind(**fields)


def _store_worker(state: WorkerState) -> dict[str, Any]:
    stream = state.stream
    snapshot = stream.snapshot
    return {
        "draws": rng_state.portable(state.rng_states),
        "late_generators": {name: pickle.loads(g) for name, g in state.late_generators.items()},
        "drawn": stream.consumed,
        "batches": stream.batches,
        "snapshot": snapshot and tuple(packing.unpack(snapshot.saved)),
        "snapshot_drawn": snapshot and snapshot.consumed,
        "snapshot_ended": snapshot is not None and snapshot.ended,
        "snapshot_runs_out": snapshot is not None and snapshot.read_to_end,
        "snapshot_shufflers": {} if snapshot is None else snapshot.shufflers,
        **({"snapshot_read_on": snapshot.read_on} if snapshot and snapshot.read_on else {}),
        "snapshot_draws": rng_state.portable(stream.rng_states),
    }


def _restore_worker(stored: dict[str, Any]) -> WorkerState:
    snapshot = None
    if stored["snapshot"] is not None:
        snapshot = StreamSnapshot(
            packing.pack(SavedState(*stored["snapshot"])),
            stored["snapshot_drawn"],
            stored["snapshot_ended"],
            stored["snapshot_runs_out"],
            stored["snapshot_shufflers"],
            stored.get("snapshot_read_on", 0),
        )
    stream = StreamPosition(stored["drawn"], snapshot, stored["snapshot_draws"], stored["batches"])
    late = {name: pickle.dumps(found) for name, found in stored["late_generators"].items()}
    return WorkerState(stored["draws"], late, stream)
