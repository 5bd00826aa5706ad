import random
import threading

import av
import psutil
import pytest
import torch

from stoker import DataLoader, StokerWarning
from stoker.readers import Video
from stoker.readers.video.decoder import Decoder
from tests.readers.data import mean_error, straight_decode, write, write_video
from tests.support.events import eventually


def x264(parameters):
    return {"options": {"x264-params": f"keyint=12:scenecut=0:b-adapt=0:{parameters}"}}


def codec(name, **options):
    return {"codec": name, "options": {"g": "12", **options}}


X265 = {"x265-params": "keyint=12:log-level=none:pools=none:frame-threads=1", "preset": "ultrafast"}
KINDS = {
    "b-frames.mp4": {},
    "b-frames.mkv": {},
    "b-frames.avi": {},
    "b-frames.ts": {},
    "b-frames.flv": {},
    "raw.h264": {},
    "narrow.mp4": {"size": (72, 50)},
    "open-gop.mp4": x264("open-gop=1:bframes=3"),
    "intra-refresh.mp4": x264("intra-refresh=1:bframes=0:ref=1"),
    "interlaced.mp4": x264("tff=1"),
    "variable-rate.mp4": {"times": [n * n // 4 + n for n in range(40)]},
    "edit-list.mp4": {"times": list(range(-5, 35))},
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "10-bit.mp4": {"codec": "libx265", "options": X265, "pixels": "yuv420p10le", "size": (64, 64)},
    "vp9.webm": codec("libvpx-vp9", deadline="realtime"),
    "vp8.webm": codec("libvpx", **{"auto-alt-ref": "1", "lag-in-frames": "8"}),
    "mpeg4.avi": codec("mpeg4", bf="2"),
    "mpeg4.mp4": codec("mpeg4", bf="2"),
    "mpeg2.mpg": codec("mpeg2video", bf="2"),
    "mjpeg.mov": {**codec("mjpeg"), "pixels": "yuvj420p"},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    options = {"movflags": "faststart"}
    return write_video(tmp_path_factory.mktemp("video") / "v.mp4", 96, container_options=options)


@pytest.mark.parametrize("name", KINDS)
def test_frame_i_is_frame_i_of_a_straight_decode(tmp_path, name):
    path = write_video(tmp_path / name, **KINDS[name])
    expected = straight_decode(path)
    video = Video(path)
    assert len(video) == len(expected) == (35 if name == "edit-list.mp4" else 40)
    order = list(range(len(video)))
    for index in order[::-1] + order + random.Random(0).choices(order, k=60):
        assert torch.equal(video[index], expected[index]), index


def test_a_recording_that_starts_between_keyframes(tmp_path):
    whole = write_video(tmp_path / "whole.mkv")
    with av.open(str(whole)) as source, av.open(str(tmp_path / "cut.mkv"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][5:]:
            packet.stream = stream
            target.mux(packet)
    expected = straight_decode(tmp_path / "cut.mkv")
    assert torch.equal(torch.stack(list(Video(tmp_path / "cut.mkv"))), expected)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_rotation(tmp_path, rotation, mirror):
    path = write_video(tmp_path / "v.mp4", 2, rotation=rotation, mirror=mirror)
    turned = straight_decode(path)[1].rot90(rotation // 90, (1, 2))
    assert torch.equal(Video(path)[1], turned.flip(2) if mirror else turned)
    assert Video(path, size=(10, 20))[1].shape == (3, 10, 20)


def test_clips_stride_size_and_gray(path):
    expected = straight_decode(path)
    clips = Video([path, path], clip=4, stride=3)
    assert len(clips) == 2 * 29
    for index in [*range(58), 20, 3, 28, 9]:
        assert torch.equal(clips[index], expected[::3][index % 29 :][:4])
    assert torch.equal(Video(path, gray=True)[50], straight_decode(path, "gray")[50])
    small = torch.nn.functional.avg_pool2d(expected[7].float(), 2)
    assert mean_error(Video(path, size=(24, 32))[7], small) < 8
    assert Video(path, clip=2, transform=len)[0] == 2


def test_short_videos_are_reported(path, tmp_path):
    short = write_video(tmp_path / "short.mp4", 3)
    with pytest.raises(ValueError, match="has 3 frames, but a clip of 4 at stride 2 needs 7"):
        Video(short, clip=4, stride=2)
    with pytest.warns(StokerWarning, match=r"short\.mp4"):
        assert len(Video([short, path], clip=4)) == 93


@pytest.mark.parametrize(("shuffle", "most"), [(False, 1), (True, 4)])
def test_the_sampler_seeks_at_most_once_a_block(path, monkeypatch, shuffle, most):
    seeks = []
    seek = Decoder._seek
    monkeypatch.setattr(Decoder, "_seek", lambda self, key: (seeks.append(key), seek(self, key)))
    video = Video(path, clip=3)
    for index in video.sampler(shuffle):
        video[index]
    assert 1 <= len(seeks) <= most


def test_a_workers_share_of_an_ordered_epoch_needs_one_decoder(path):
    video = Video(path)
    before = psutil.Process().num_fds()
    for index in [*range(10), *range(30, 40), *range(60, 70), 90]:
        video[index]
    assert psutil.Process().num_fds() - before == 1


def test_two_ranges_read_alternately_keep_a_decoder_each(path, monkeypatch):
    seeks = []
    seek = Decoder._seek
    monkeypatch.setattr(Decoder, "_seek", lambda self, key: (seeks.append(key), seek(self, key)))
    video = Video(path)
    for index in video.sampler(False, batch_size=8, num_workers=2):
        video[index]
    assert len(seeks) <= 3


def test_many_files_keep_few_open(path):
    links = [path.with_name(f"link{number}.mp4") for number in range(40)]
    for link in links:
        link.symlink_to(path)
    video = Video(links, stride=96)
    before = psutil.Process().num_fds()
    assert len(torch.stack(list(video)).unique(dim=0)) == 1
    assert psutil.Process().num_fds() - before <= 12
    for index in video.sampler():
        video[index]
        assert psutil.Process().num_fds() - before <= 12 + 16


@pytest.mark.parametrize("shuffle", [None, False, True])
def test_the_next_video_is_opened_before_it_is_needed(path, tmp_path, monkeypatch, shuffle):
    links = [tmp_path / f"{number}.mp4" for number in range(20)]
    for link in links:
        link.symlink_to(path)
    video = Video(links, stride=48)
    opened = []
    open_now = av.open

    def note(name, **options):
        opened.append((name, threading.current_thread() is threading.main_thread()))
        return open_now(name, **options)

    expected = straight_decode(path)
    monkeypatch.setattr(av, "open", note)
    order = list(range(40) if shuffle is None else video.sampler(shuffle, window=1))
    for turn, index in enumerate(order):
        name = str(links[index // 2])
        assert turn < 2 or eventually(lambda name=name: (name, False) in opened)
        assert torch.equal(video[index], expected[index % 2 * 48])
    assert len(opened) == 20


def test_a_video_that_fails_to_open_ahead_raises_when_it_is_read(path, tmp_path):
    gone = write(tmp_path / "gone.mp4", path.read_bytes())
    video = Video([path, gone], stride=32)
    gone.unlink()
    assert len([video[index] for index in range(3)]) == 3
    with pytest.raises(FileNotFoundError, match=r"record 3 .*gone\.mp4"):
        video[3]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_truncated_video_gives_its_start_and_then_an_error(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == "mp4" else None
    whole = write_video(tmp_path / f"whole.{suffix}", 96, container_options=options)
    data = whole.read_bytes()
    video = Video(write(tmp_path / f"cut.{suffix}", data[: len(data) * 2 // 3]))
    good = len(video) - 1
    assert 10 < good < 96
    assert torch.equal(torch.stack([video[i] for i in range(good)]), straight_decode(whole)[:good])
    with pytest.raises(OSError, match=rf"record {good}.*cut\.{suffix}.*truncated"):
        video[good]


def test_corruption_affects_only_its_own_keyframe_interval(path, tmp_path):
    data = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        key = [packet for packet in container.demux() if packet.is_keyframe][3]
    data[key.pos : key.pos + key.size] = b"\x7f" * key.size
    video = Video(write(tmp_path / "bad.mp4", data))
    expected = straight_decode(path)
    assert len(video) == 96
    for index in range(96):
        if 36 <= index < 48:
            with pytest.raises(OSError, match=rf"frame {index}\) of .*bad\.mp4.*corrupt"):
                video[index]
        else:
            assert torch.equal(video[index], expected[index])


def test_workers_read_ranges_of_their_own(path):
    video = Video(path, range(96), transform=lambda _: torch.utils.data.get_worker_info().id)
    options = {"batch_size": 10, "num_workers": 2}
    seen = {0: [], 1: []}
    for workers, frames in DataLoader(video, sampler=video.sampler(False, **options), **options):
        seen[int(workers[0])] += frames.tolist()
    assert seen == {0: list(range(50)), 1: list(range(50, 96))}


class Inverted(Video):
    def __getitem__(self, index):
        frames, labels = super().__getitem__(index)
        return 255 - frames, labels


@pytest.mark.parametrize(
    ("reader", "options"),
    [(Video, {}), (Video, {"clip": 3}), (Video, {"transform": torch.fliplr}), (Inverted, {})],
)
def test_workers_that_write_frames_in_place_give_the_same_batches(path, reader, options):
    video = reader(path, range(96), **options)
    found = list(DataLoader(video, 20, num_workers=1))
    torch.testing.assert_close(found, list(torch.utils.data.DataLoader(video, 20)), rtol=0, atol=0)


def test_frames_of_two_sizes_do_not_share_a_batch(path, tmp_path):
    video = Video([path, write_video(tmp_path / "small.mp4", 4, size=(32, 32))])
    with pytest.raises(RuntimeError, match=r"sample 96"):
        list(DataLoader(video, 100, num_workers=1))
