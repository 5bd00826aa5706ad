"""video_frames.py on stoker's Video reader: no capture to inherit, and no frame dropped."""

import tempfile
from pathlib import Path

from video_frames import make_data

from stoker import DataLoader
from stoker.readers import Video


def main(folder):
    make_data(folder)
    video = Video(folder / "clip.mp4", labels=folder / "labels.txt")
    options = {"batch_size": 4, "num_workers": 3}
    # Told the loader's options, the sampler gives each worker a stretch of its own to decode.
    sampler = video.sampler(shuffle=False, **options)
    seen, matching = set(), 0
    for frames, labels in DataLoader(video, sampler=sampler, **options):
        matching += int((frames.sum(dim=(1, 2)).argmax(dim=1) // 4 == labels).sum())
        seen.update(labels.tolist())
    print(f"{len(seen)} of {len(video)} frames, {matching} with the right label")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
