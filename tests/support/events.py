"""Signals between a test and its workers.

They live in files and hold nothing open, so they survive any start method and any kill, and the
loader's audit finds nothing in them.
"""

import json
import time


def eventually(condition, within=20.0):
    """Whether `condition` came true before the deadline."""
    deadline = time.monotonic() + within
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def block_forever():
    """Wait as slow storage does: in a way that nobody can prove to be a deadlock."""
    time.sleep(600)


class Flag:
    def __init__(self, path):
        self.path = path

    def set(self):
        self.path.touch()

    def is_set(self):
        return self.path.exists()

    def claim(self):
        """Set the flag. True for the first caller only."""
        try:
            self.path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def wait(self):
        assert eventually(self.is_set), f"{self.path.name} was never set"


class Journal:
    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, entry):
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def entries(self):
        whole_lines = self.path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]

    def wait_for(self, count):
        assert eventually(lambda: len(self.entries()) >= count), f"only {self.entries()}"
