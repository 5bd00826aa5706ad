"""Runs a dataset's own Pillow and torchvision calls on stoker's kernels, with the same bits.

docs/images.md explains the design. Importing this package imports neither library.
"""

from stoker.images.context import FastImages, decode_rgb, preload
from stoker.images.counts import ImageCounts

__all__ = ["FastImages", "ImageCounts", "decode_rgb", "preload"]
