"""A dataset that steps through LMDB is given code to paste, which reads each record once."""

import queue
import textwrap
import threading

import pytest

from stoker import DataLoader
from tests.support.messages import stoker_warnings
from tests.support.optional import optional
from tests.support.processes import isolated, linux_only

lmdb = optional("lmdb")

pytestmark = linux_only

RECORDS = [b"%d" % number for number in range(24)]


class Cursors:
    def __init__(self, paths):
        self.cursors = [lmdb.open(path, readonly=True).begin().cursor() for path in paths]

    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, index):
        while not self.cursors[0].next():
            self.cursors.pop(0)
        return self.cursors[0].value()


class OpensOneAtATime(Cursors):
    def __init__(self, paths):
        self.paths = paths
        self.ready = queue.Queue(2)
        threading.Thread(target=self.refill, daemon=True).start()

    def refill(self):
        for path in self.paths:
            with lmdb.open(path, readonly=True) as shard, shard.begin() as transaction:
                for _, value in transaction.cursor():
                    self.ready.put(value)

    def __getitem__(self, index):
        return self.ready.get()


def warning_for(kind, paths):
    with stoker_warnings() as texts:
        assert [r for batch in DataLoader(kind(paths), 4, num_workers=2) for r in batch] == RECORDS
    (text,) = texts
    return text


@pytest.mark.parametrize("beside_others", [False, True])
@pytest.mark.parametrize("kind", [Cursors, OpensOneAtATime])
def test_the_pasted_code_gives_each_record_once(kind, beside_others, tmp_path):
    folder = tmp_path / 'it\'s "{here}"'
    folder.mkdir()
    paths = [str(folder / f"shard{number}") for number in range(3 + beside_others)]
    for number, path in enumerate(paths):
        with lmdb.open(path) as shard, shard.begin(write=True) as transaction:
            for key in range(8 * number, 8 * number + 8):
                transaction.put(b"%02d" % key, b"%d" % key)
    text = isolated(warning_for, kind, paths[:3])
    assert kind.__name__ in text and (repr(str(folder)) in text) != beside_others
    pasted = {}
    exec(textwrap.dedent(text.partition("\n\n")[2]), pasted)
    with pasted["loader"] as loader:
        assert [record for batch in loader for record in batch] == RECORDS
    assert (loader.batch_size, loader.threads) == (4, "auto")
