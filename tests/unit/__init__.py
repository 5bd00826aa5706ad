"""Decisions, tested with no process and no clock."""
