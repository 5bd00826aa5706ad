import pytest

from stoker.checkpoint.copying import copy_of


@pytest.mark.parametrize("count", [3, 2000])
def test_no_list_is_shared_with_the_copy(count):
    def make():
        return {
            "indices": list(range(count)),
            "batches": [[n, n + 1] for n in range(count)],
            "buckets": [[[n]] for n in range(count)],
            "mixed": [*range(count), [1]],
        }

    state = make()
    copied = copy_of(state)
    for changed in (
        state["indices"],
        state["batches"][1],
        state["buckets"][1][0],
        state["mixed"][-1],
    ):
        changed.clear()
    assert copied == make()
