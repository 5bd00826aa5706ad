"""A cv2.VideoCapture opened before the fork is reopened in each worker."""

import pytest
from torch.utils.data import IterableDataset, get_worker_info

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import Computed, InWorkers, share
from tests.support.messages import stoker_warnings, warns_once
from tests.support.optional import optional
from tests.support.processes import linux_only
from tests.support.video import FRAMES, next_number, number_at, write_clip

cv2 = optional("cv2")

pytestmark = linux_only

ALL_FRAMES = list(range(FRAMES))


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4")


class Frames(Computed):
    def __init__(self, path):
        self.capture = cv2.VideoCapture(path)
        self.size = FRAMES

    def __del__(self):
        self.capture.release()

    def __getitem__(self, index):
        return number_at(self.capture, index)


class Playback(IterableDataset):
    """Reads on from wherever the capture stands."""

    def __init__(self, path, skip):
        self.capture = cv2.VideoCapture(path)
        self.left = FRAMES - skip
        for _ in range(skip):
            self.capture.read()

    def __del__(self):
        self.capture.release()

    def __iter__(self):
        assert get_worker_info().num_workers == 3
        return iter(share([next_number(self.capture) for _ in range(self.left)]))


def test_seeking_by_index_leaves_the_parents_capture_where_it_was(clip):
    dataset = Frames(clip)
    assert dataset[4] == 4
    loader = DataLoader(InWorkers(dataset), 4, num_workers=2)
    assert values(loader) == values(loader) == ALL_FRAMES
    assert [next_number(dataset.capture) for _ in range(5, FRAMES)] == ALL_FRAMES[5:]


@pytest.mark.parametrize("skip", [0, 7])
def test_a_stream_goes_on_from_the_position_of_the_capture(skip, clip):
    assert values(DataLoader(Playback(clip, skip), num_workers=3)) == ALL_FRAMES[skip:]


def test_settings_survive(clip):
    capture = cv2.VideoCapture(clip)
    assert capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
    dataset = InWorkers(Computed(lambda _: capture.get(cv2.CAP_PROP_CONVERT_RGB), 2))
    assert values(DataLoader(dataset, num_workers=2)) == [0, 0]


@pytest.mark.parametrize("release_first", [False, True])
def test_worker_init_may_replace_the_capture(release_first, clip):
    def reopen(_):
        frames = get_worker_info().dataset.dataset
        if release_first:
            frames.capture.release()
        frames.capture = cv2.VideoCapture(clip)

    loader = DataLoader(InWorkers(Frames(clip)), 4, num_workers=2, worker_init_fn=reopen)
    assert values(loader) == ALL_FRAMES


def test_a_capture_that_is_closed_or_opened_late_needs_nothing(clip):
    capture = cv2.VideoCapture()

    def read(index):
        assert capture.isOpened() or capture.open(clip)
        return number_at(capture, index)

    assert values(DataLoader(InWorkers(Computed(read, FRAMES)), 4, num_workers=2)) == ALL_FRAMES


def test_clips_that_look_alike_are_never_mixed_up(clip, tmp_path):
    dataset = Frames(clip) + Frames(write_clip(tmp_path / "sequel.mp4", first=FRAMES))
    loader = DataLoader(dataset, 4, num_workers=2)
    with stoker_warnings() as texts:
        assert values(loader) == values(loader) == list(range(2 * FRAMES))
    # Either the loader can tell the files apart, or it gives up workers and says why.
    assert len(texts) == (loader.stats().workers < 2)
    assert all("capture" in text for text in texts)


def test_a_split_that_drops_frames_is_reported(clip):
    class Lossy(IterableDataset):
        def __init__(self):
            self.capture = cv2.VideoCapture(clip)

        def __len__(self):
            return 23

        def __iter__(self):
            info = get_worker_info()
            each = len(self) // info.num_workers
            for position in range(info.id * each, (info.id + 1) * each):
                yield number_at(self.capture, position)

    with warns_once(21, 23):
        assert sorted(values(DataLoader(Lossy(), 4, num_workers=3))) == ALL_FRAMES[:21]
