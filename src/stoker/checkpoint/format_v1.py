"""A State as the dict that users store: a version, and JSON text with a checksum."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stoker.checkpoint import json_codec
from stoker.checkpoint.state import (
    Deal,
    LoaderSignature,
    Loading,
    SamplerPosition,
    SamplerStartState,
    State,
)
from stoker.errors import show

VERSION = 1
_ENTRIES = ("version", "epoch", "batches", "position", "objects")
_AFTERWARDS = "The loader is unchanged."


def serialize(state: State) -> dict[str, Any]:
    within: Any = state.within
    if within is not None:
        within = {**vars(within), "deal": within.deal and vars(within.deal)}
    fields = {
        **vars(state),
        "shape": vars(state.shape),
        "opening": vars(state.opening),
        "within": within,
        "loadings": list(map(vars, state.loadings)),
    }
    encoder = json_codec.Encoder()
    text = json.dumps(encoder.encode(fields), separators=(",", ":"))
    # With its checksum in one entry, as torch.distributed.checkpoint takes each from another rank.
    position = f"{_checksum(text)} {text}"
    return {**_shown(state), "position": position, "objects": copy.deepcopy(encoder.objects)}


def _shown(state: State) -> dict[str, int]:
    """What users may read."""
    epoch, batches = (state.epoch + 1, 0) if state.had_the_last else (state.epoch, state.batches)
    return {"version": VERSION, "epoch": epoch, "batches": batches}


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def deserialize(stored: Any) -> State:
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
    position, objects = stored["position"], stored["objects"]
    checksum, _, text = position.partition(" ") if type(position) is str else ("", "", "")
    try:
        if checksum != _checksum(text) or type(objects) is not list:
            raise ValueError("its checksum does not match")
        state = _parse(json_codec.decode(json.loads(text), copy.deepcopy(objects)))
        for name, value in _shown(state).items():
            if type(stored[name]) is not int or stored[name] != value:
                raise ValueError(f"its {name!r} has been changed")
    except Exception as error:
        raise ValueError(
            f"This state is damaged, or cannot be read here: {error}. Use an earlier checkpoint. "
            + _AFTERWARDS
        ) from error
    return state


def _parse(fields: dict[str, Any]) -> State:
    within = fields["within"]
    if within is not None:
        within = SamplerPosition(**{**within, "deal": within["deal"] and Deal(**within["deal"])})
    return replace(
        State(**fields),
        shape=LoaderSignature(**fields["shape"]),
        opening=SamplerStartState(**fields["opening"]),
        within=within,
        loadings=[Loading(**loading) for loading in fields["loadings"]],
    )
