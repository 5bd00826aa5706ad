"""Datasets for images, video, LMDB shards and tar shards, and batch transforms for their output."""

from stoker.readers.images.dataset import Images
from stoker.readers.images.decode_batch import DecodeBatch
from stoker.readers.images.decoding import decode_image
from stoker.readers.images.normalize import Normalize
from stoker.readers.lmdb.dataset import LmdbShards
from stoker.readers.tar.dataset import TarShards
from stoker.readers.video.dataset import Video

__all__ = ["DecodeBatch", "Images", "LmdbShards", "Normalize", "TarShards", "Video", "decode_image"]
