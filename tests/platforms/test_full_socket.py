"""macOS answers a write to a full socket with EMSGSIZE or ENOBUFS, where Linux says EAGAIN."""

import errno
import os
import sys

import pytest

from stoker.system.shared_file import SharedFile
from stoker.transport.channel import Channel

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="passes no descriptors")


class Refusing:
    """A socket that refuses its first writes, and then all that are larger than its buffer."""

    def __init__(self, real, number, refusals):
        self.real, self.number, self.refusals = real, number, refusals

    def __getattr__(self, name):
        return getattr(self.real, name)

    def check(self, size):
        self.refusals -= 1
        if self.refusals >= 0 or size > 2048:
            raise OSError(self.number, os.strerror(self.number))

    def send(self, data, *rest):
        self.check(len(data))
        return self.real.send(data, *rest)

    def sendmsg(self, buffers, *rest):
        self.check(len(buffers[0]))
        return self.real.sendmsg(buffers, *rest)


@pytest.fixture
def ends():
    pair = Channel.pair()
    yield pair
    for end in pair:
        end.close()


@pytest.mark.parametrize("number", [errno.EMSGSIZE, errno.ENOBUFS])
def test_messages_and_files_arrive_whole_and_once(ends, number):
    sender, receiver = ends
    sender._socket = Refusing(sender._socket, number, refusals=5)
    file = SharedFile.create("test")
    file.append(b"shared")
    sender.post("first")
    sender.flush()
    assert sender.has_unsent
    sender.send(bytes(10_000), file)
    (first, none), (second, received) = receiver.receive()
    assert (first, none, second) == ("first", None, bytes(10_000))
    assert os.pread(received.descriptor, 9, 0) == b"shared"
    assert not receiver._files


def test_any_other_error_is_raised(ends):
    ends[0]._socket = Refusing(ends[0]._socket, errno.EINVAL, refusals=1)
    with pytest.raises(OSError, match="Invalid argument"):
        ends[0].send("message")
