"""Checks the gain that the doctor states against the gain from following its advice."""
