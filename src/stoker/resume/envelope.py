"""A State as the dict that users store: a version, JSON text, and a checksum."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stoker.errors import show
from stoker.resume import plain
from stoker.resume.state import Deal, Loading, Opening, Pass, Shape, State

VERSION = 1
_SEALED = ("version", "epoch", "batches", "position")
_AFTERWARDS = "The loader is unchanged."


def seal(state: State, epoch: int, batches: int) -> dict[str, Any]:
    """`epoch` and `batches` are for the user to read."""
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
    encoder = plain.Encoder()
    position = json.dumps(encoder.encode(fields), separators=(",", ":"))
    sealed = {"version": VERSION, "epoch": epoch, "batches": batches, "position": position}
    return {**sealed, "checksum": _checksum(sealed), "objects": copy.deepcopy(encoder.objects)}


def _checksum(sealed: Mapping[str, Any]) -> str:
    text = "\n".join(f"{type(sealed[name]).__name__} {sealed[name]}" for name in _SEALED)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def unseal(stored: Any) -> State:
    """Keys that it does not know are ignored: frameworks add their own."""
    if not isinstance(stored, Mapping):
        raise TypeError(
            f"load_state_dict() takes the dict that state_dict() gave, but got {show(stored)}."
        )
    version = stored.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This state has format version {version}, from a newer stoker: this one reads up to "
            f"version {VERSION}. Upgrade stoker. {_AFTERWARDS}"
        )
    if missing := [name for name in (*_SEALED, "checksum", "objects") if name not in stored]:
        raise ValueError(
            "This state is damaged, or not from a stoker.DataLoader's state_dict(): it lacks "
            f"{', '.join(map(repr, missing))}. {_AFTERWARDS}"
        )
    checksum, objects = stored["checksum"], stored["objects"]
    if type(checksum) is not str or checksum != _checksum(stored) or type(objects) is not list:
        raise ValueError(
            "This state is damaged: its checksum does not match. Use an earlier checkpoint. "
            + _AFTERWARDS
        )
    try:
        return _parse(plain.decode(json.loads(stored["position"]), copy.deepcopy(objects)))
    except Exception as error:
        raise ValueError(
            f"This state is damaged or cannot be read here ({type(error).__name__}: {error}). "
            + _AFTERWARDS
        ) from error


def _parse(fields: dict[str, Any]) -> State:
    within = fields["within"]
    if within is not None:
        within = Pass(**{**within, "deal": within["deal"] and Deal(**within["deal"])})
    return replace(
        State(**fields),
        shape=Shape(**fields["shape"]),
        opening=Opening(**fields["opening"]),
        within=within,
        loadings=[Loading(**loading) for loading in fields["loadings"]],
    )
