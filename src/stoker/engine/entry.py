"""What a loader calls in the engine.

It is imported whole, and before any fork, so that neither an epoch nor a worker pays for it.
"""

from __future__ import annotations

from stoker.checkpoint import sampler_state
from stoker.engine import config, iterator, loader_state, short_epochs, watchdog, wrapped_state


class Engine:
    """The names that `loader.py` uses, which it cannot import before its first loader."""

    LoaderConfig = config.LoaderConfig
    LoaderIterator = iterator.LoaderIterator
    LoaderState = loader_state.LoaderState
    SamplerInfo = sampler_state.SamplerInfo
    short_epochs = short_epochs
    wrapped_state = wrapped_state
    stop_idle_thread = staticmethod(watchdog.stop_idle_thread)
