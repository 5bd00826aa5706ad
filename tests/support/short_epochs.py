"""Gets a test the cheap iterator, which otherwise depends on the pace of earlier tests."""

import math

from stoker.engine import short_epochs


def force_short_epochs(monkeypatch, *kinds):
    """As if these classes of dataset had long been iterated at a high rate."""
    monkeypatch.setattr(short_epochs, "_MIN_CREDIT", 0)
    monkeypatch.setattr(short_epochs, "_MAX_GAP", math.inf)
    monkeypatch.setattr(short_epochs, "_MAX_BATCH", math.inf)
    monkeypatch.setattr(short_epochs, "_paces", {id(kind): short_epochs._Pace() for kind in kinds})
