"""Decisions as pure state machines: no process, no clock, no I/O."""
