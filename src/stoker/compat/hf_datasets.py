"""Where a stream of Hugging Face's datasets package departs from torchdata's protocol."""

from __future__ import annotations

from typing import Any

_START = "_starting_state_dict"
_GIVEN = "_stoker_starting_state"


def state_loses_samples(stream: Any) -> bool:
    """Its state leaves out what a shuffle buffer holds, and does not load in a worker."""
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    own = getattr(stream, "__dict__", {})
    parts = [own.get("_ex_iterable"), own.get("ex_iterable"), *(own.get("ex_iterables") or ())]
    return any(state_loses_samples(part) for part in parts if part is not None)


def note_start(stream: Any) -> None:
    """After load_state_dict. A state that the user loads is theirs to keep."""
    if _START in (own := getattr(stream, "__dict__", {})):
        own[_GIVEN] = own[_START]


def forget_start(stream: Any) -> None:
    """It would begin every later pass at the checkpoint too."""
    if _GIVEN in (own := getattr(stream, "__dict__", {})) and own.pop(_GIVEN) is own[_START]:
        own[_START] = None
