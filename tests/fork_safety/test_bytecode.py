import pytest

from stoker.safety.bytecode import ADVANCE, ARGUMENT, ITEM, LOOP, NEXT, STORE, read


def reading(body):
    namespace = {}
    exec("def method(self, index):\n " + body.replace("\n", "\n "), namespace)
    return read(namespace["method"].__code__)


@pytest.mark.parametrize(
    ("body", "chain"),
    [
        ("self.file.seek(index)", ("file", "seek")),
        ("self.shards[0].next()", ("shards", ITEM, "next")),
        ("file = self.file\nreturn file.read()", ("file", "read")),
        ("self.file = None", ("file", STORE)),
        ("self.at += 1", ("at", ADVANCE)),
        ("self.at = (self.at + 1) % 10", ("at", ADVANCE)),
        ("self.at = 1 + self.at", ("at", ADVANCE)),
        ("self.cache[index] = 1", ("cache", "__setitem__")),
        ("return next(self.rows)", ("rows", NEXT)),
        ("return next(iter(self.rows), None)", ("rows", NEXT)),
        ("for row in self.rows: pass", ("rows", LOOP)),
        ("for n, row in enumerate(self.rows): pass", ("rows", LOOP)),
        ("yield from self.rows", ("rows", LOOP)),
        ("return load(self.file)", ("file", ARGUMENT)),
        ("return load(1, source=self.file)", ("file", ARGUMENT)),
        ("return self.data[self.at]", ("at", ARGUMENT)),
        ("return self.data[self.at : 9]", ("at", ARGUMENT)),
        ("return self.at, 1", ("at", ARGUMENT)),
        ("return [self.file.read(n) for n in index]", ("file", "read")),
        ("file = self.file\nreturn lambda: file.read()", ("file", "read")),
        ("with self.lock:\n self.file.read()", ("file", "read")),
        ("try:\n 1 / index\nexcept OSError:\n self.file.close()", ("file", "close")),
    ],
)
def test_what_is_seen(body, chain):
    assert ("self", *chain) in reading(body).chains


@pytest.mark.parametrize(
    ("body", "chain"),
    [
        ("self.at = index + 1", ("at", ADVANCE)),
        ("self.at = self.start + 1", ("at", ADVANCE)),
        ("return self.at", ("at", STORE)),
        ("file = self.file\nfile = open(index)\nfile.read()", ("file", "read")),
        ("self.open().read()", ("open", "read")),
        ("next(index, self.rows)", ("rows", NEXT)),
        ("return lambda self: self.file", ("file",)),
    ],
)
def test_what_is_not(body, chain):
    assert ("self", *chain) not in reading(body).chains


@pytest.mark.parametrize(
    ("body", "used"),
    [
        ("return self.data[index]", True),
        ("return index * 2", True),
        ("return f'{index}.jpg'", True),
        ("return [self.data[index] for _ in 'ab']", True),
        ("if self.wraps: index = 0\nreturn self.data[index]", True),
        ("return next(self.rows)", False),
        ("if index >= 9: raise IndexError(index)", False),
        ("assert index < 9, index", False),
        ("index = self.at\nreturn self.data[index]", False),
    ],
)
def test_whether_the_index_is_really_used(body, used):
    found = reading(body)
    assert ("index" in found.selecting | found.returned) is used


def test_an_index_that_is_only_handed_on_is_left_to_the_callee():
    found = reading("return self.load(1, index)")
    assert found.handed_on == {("index", ("self", "load"), 1)}
    assert "index" not in found.selecting


def test_a_long_chain_is_cut():
    assert 2 < max(map(len, reading("self" + ".next" * 500).chains)) < 50
