"""Small files of each kind, whose records show their own numbers."""

import io
import tarfile

import av
import lmdb
import numpy as np
import torch
from PIL import Image


def picture(width=320, height=240, seed=0):
    """Detail at several scales, as in a photograph."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((width, height))
        for side in (4, 16, 48)
    ]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(number):
    return encode(Image.new("RGB", (8, 8), (number % 256, number // 256, 0)), "PNG")


def number_of(image):
    return int(image[0, 0, 0]) + 256 * int(image[1, 0, 0])


def chw(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def mean_error(ours, theirs):
    assert ours.shape == theirs.shape
    return (ours.float() - theirs.float()).abs().mean().item()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def tar_bytes(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def numbered_tar(numbers, mode="w"):
    fields = (("cls", lambda n: b"%d" % n), ("bin", lambda n: np.random.default_rng(n).bytes(700)))
    return tar_bytes([(f"{n:05}.{name}", make(n)) for n in numbers for name, make in fields], mode)


def class_of(sample):
    return int(sample["cls"])


def write_lmdb(path, numbers, subdir=True, extra=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(path), subdir=subdir, sync=False) as shard, shard.begin(write=True) as txn:
        for key, value in [*((b"r%05d" % n, b"%d" % n) for n in numbers), *extra]:
            txn.put(key, value)
    return path


def value_of(key, value):
    return int(value)


def write_video(
    path,
    count=40,
    codec="libx264",
    options=None,
    *,
    pixels="yuv420p",
    size=(64, 48),
    times=None,
    rotation=0,
    mirror=False,
    container_options=None,
):
    scene = np.asarray(picture(size[0] + 2 * count, size[1] + count))
    if options is None:
        options = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, 25, options, width=size[0], height=size[1])
        stream.pix_fmt = pixels
        stream.thread_count = 1
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for number in range(count):
            view = scene[number : number + size[1], 2 * number : 2 * number + size[0]]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(view))
            frame = frame.reformat(format=pixels, threads=1)
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def straight_decode(path, layout="rgb24"):
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        frames = [frame.to_ndarray(format=layout, threads=1) for frame in container.decode(video=0)]
    stacked = torch.from_numpy(np.stack(frames))
    return stacked[:, None] if layout == "gray" else stacked.permute(0, 3, 1, 2)
