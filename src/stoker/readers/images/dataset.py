"""The `Images` dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.readers.arguments import Size, optional_function
from stoker.readers.errors import reading, users_code
from stoker.readers.images import decode_batch, decoding
from stoker.readers.images.geometry import CropOptions
from stoker.readers.images.listing import find_images
from stoker.readers.locations import Location, is_url
from stoker.readers.remote.files import ByteRange, RemoteFiles
from stoker.readers.remote.reader import RemoteReader
from stoker.readers.sampler import Layout
from stoker.readers.tables import Column, Columns


class Images(RemoteReader):
    """A dataset of image files. A sample is (upright uint8 CHW RGB tensor, label).

    Args:
        root_or_paths: A folder laid out for ImageFolder, a list of paths or of (path, label), or
            a table of paths and labels: a text or CSV file, a DataFrame or a dict of columns.
            Paths may be on s3:// or http(s)://.
        size: One number for a square, or (height, width). None keeps each image's own.
        crop: "random", as RandomResizedCrop; "center", as Resize and CenterCrop; or None, which
            stretches the whole image to `size`.
        flip: Mirror half of the images.
        transform: Called last, on the tensor.
        root: The folder of a table's or a list's images. None: the file's own, or the working one.
        path_column: The name or position of the table's paths, or ids with no extension.
        label_column: Likewise, of its labels. A list gives a vector, and [] the folders' names.
    """

    def __init__(
        self,
        root_or_paths: Location | Iterable[Any],
        size: Size | None = None,
        crop: str | None = None,
        flip: bool = False,
        transform: Callable[[torch.Tensor], Any] | None = None,
        *,
        root: Location | None = None,
        path_column: Column | None = None,
        label_column: Columns | None = None,
    ) -> None:
        decoding.require_decoders()
        self._crop_options = CropOptions.checked(size, crop, flip)
        self.transform = optional_function("transform", transform)
        listing = find_images(root_or_paths, root, path_column, label_column)
        self.paths: Sequence[str] = listing.paths
        self.targets: NDArray[Any] = listing.targets
        self.classes = listing.classes
        self.class_to_idx = {name: target for target, name in enumerate(self.classes)}
        self._versions = listing.versions
        self._is_encoded = False
        maybe_urls = self.paths if listing.paths.holds("://") else ()
        urls = {url.partition(":")[0]: url for url in maybe_urls if is_url(url)}
        self._remote = RemoteFiles(urls.values()) if urls else None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        record = self._record(index)
        path = self.paths[record]
        what = f"image {record}, {path}"
        with reading(what):
            data = self._read(record, path)
            if self._is_encoded:
                return decode_batch.pack(data, self._crop_options, what), self._label(record)
            image = decoding.decode(data, self._crop_options)
        if self.transform is not None:
            with users_code("transform", what):
                image = self.transform(image)
        return image, self._label(record)

    def encoded(self) -> Images:
        """The same dataset with its JPEGs left as bytes, for `DecodeBatch` to decode on a GPU."""
        if self._crop_options.size is None:
            raise ValueError("Images are decoded into one batch, so encoded() needs a size.")
        if self.transform is not None:
            raise ValueError(
                "encoded() leaves no pixels for `transform`. Apply it to the batch instead, after "
                "DecodeBatch."
            )
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _is_encoded=True)
        return twin

    def _read(self, record: int, path: str) -> bytes:
        byte_range = self._byte_range(record)
        if byte_range is not None:
            return self._read_range(byte_range)
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def _label(self, record: int) -> Any:
        label = self.targets[record]
        return torch.tensor(label) if np.ndim(label) else np.asarray(label).item()

    def _byte_range(self, record: int) -> ByteRange | None:
        if self._remote is None or not is_url(url := self.paths[record]):
            return None
        return ByteRange(url, None if self._versions is None else str(self._versions[record]))

    def _layout(self) -> Layout:
        # Files gain nothing from their neighbours, and a folder's are all of one class.
        return Layout(np.arange(len(self) + 1), window=1024, opens_ahead=False)
