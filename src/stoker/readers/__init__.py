"""Datasets for images, video, LMDB shards and tar shards, and batch transforms for their output."""

from stoker.readers.image_batches import DecodeBatch
from stoker.readers.image_decoding import decode_image
from stoker.readers.images import Images
from stoker.readers.lmdb_shards import LmdbShards
from stoker.readers.normalize import Normalize
from stoker.readers.tar_shards import TarShards
from stoker.readers.video import Video

__all__ = ["DecodeBatch", "Images", "LmdbShards", "Normalize", "TarShards", "Video", "decode_image"]
