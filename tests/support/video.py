"""Clips whose frames show their own number."""

import numpy as np

from tests.support.optional import optional

cv2 = optional("cv2")

FRAMES = 24


def write_clip(path, first=0):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 25, (256, 128))
    for number in range(first, first + FRAMES):
        # The noise makes the file longer than a decoder's read buffer.
        frame = np.random.default_rng(number).integers(0, 256, (128, 256, 3), np.uint8)
        frame[:32] = 0
        for bit in range(8):
            frame[:32, 32 * bit : 32 * (bit + 1)] = 255 if number & 2**bit else 0
        writer.write(frame)
    writer.release()
    return str(path)


def next_number(capture):
    found, frame = capture.read()
    assert found, "no frame"
    bits = frame[16, 16::32, 1] > 127
    return int(bits @ 2 ** np.arange(len(bits)))


def number_at(capture, position):
    capture.set(cv2.CAP_PROP_POS_FRAMES, position)
    return next_number(capture)
