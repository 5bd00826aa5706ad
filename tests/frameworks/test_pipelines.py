import pytest

from tests.frameworks.data import SIZE, indices, served_and_marked
from tests.frameworks.host import host

EVERY = list(range(SIZE))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with host("pipelines", tmp_path_factory.mktemp("pipelines")) as run:
        yield run


@pytest.mark.parametrize("ranks", [1, 2])
def test_webdataset_splits_its_shards_as_under_torch(run, ranks):
    results = run("shards_beside_torch", ranks=ranks)
    for ours, torchs in results:
        assert served_and_marked(ours)
        assert [row[:2] for row in ours] == [row[:2] for row in torchs]
    assert sorted(row.index for ours, _ in results for row in ours) == EVERY


def test_install_serves_webloader_and_lets_it_take_stokers_arguments(run):
    rows = run("web_loader")
    assert served_and_marked(rows)
    assert sorted(indices(rows)) == EVERY


def test_albumentations_repeats_itself_in_each_worker_as_under_torch_and_is_warned_of(run):
    ours, torchs, (message,) = run("augmented_beside_torch")
    assert ours == torchs
    assert len(set(ours)) == SIZE // 2
    assert "set_random_seed" in message


def test_by_sample_no_two_augmentations_are_alike_on_any_rank(run):
    (rows, pictures), (more_rows, more_pictures) = run("augmented_by_sample", ranks=2)
    assert all(row.by_stoker for row in rows + more_rows)
    assert sorted(indices(rows + more_rows)) == EVERY
    assert len({*pictures, *more_pictures}) == SIZE
