"""The longer forms of tests/ranks: three ranks, DDP's Join, and resumes with workers."""

import pytest

from tests.ranks import test_uneven as short
from tests.ranks.job import run_job
from tests.ranks.test_uneven import LOCAL, PERSISTENT, WORKERS, Resumable, Shard, resumes
from tests.support.messages import stoker_warnings

pytestmark = pytest.mark.linux_only


def test_three_ranks_get_as_many_batches(tmp_path):
    run_job(tmp_path, 3, short.even_epochs, [20, 8, 12], [LOCAL, WORKERS, PERSISTENT])


def test_ranks_under_join_say_nothing(tmp_path):
    run_job(tmp_path, 2, short.joined_loops)


def resumed_epochs(rank):
    size = (28, 12)[rank]
    with stoker_warnings() as texts:
        for policy, last in (("stop", 5), ("repeat", 13)):
            resumes(rank, policy, lambda: Resumable(rank, size), WORKERS, [last - 3])
            resumes(rank, policy, lambda: Shard(rank, size), PERSISTENT, [last + 1])
            resumes(rank, policy, lambda: Resumable(rank, size), PERSISTENT, [last, last + 1])
        for options in (LOCAL, PERSISTENT):  # too long to be read to its end
            resumes(rank, "stop", lambda: Resumable(rank, (400, 4)[rank]), options, [2])
    assert all("fast-forwarded" in text for text in texts), texts


def test_a_resumed_run_with_workers_is_the_same(tmp_path):
    run_job(tmp_path, 2, resumed_epochs)
