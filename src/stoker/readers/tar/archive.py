"""Tar archives by WebDataset's conventions: neighbouring files that share a key are one sample."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from stoker.readers.errors import CorruptData, cause
from stoker.readers.index_cache import Arrays
from stoker.readers.locations import is_stray

STREAM_ERRORS = (
    tarfile.TarError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
    CorruptData,
)

_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__(?:$|/)")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"(\xb5/\xfd": "zstd"}
MAX_FILE_BYTES = 1 << 43
MAX_EXTENDED_HEADER_BYTES = 16 << 20
MAX_SPARSE_FILE_BYTES = 1 << 31  # its holes are filled in memory


class _StrictHeader(tarfile.TarInfo):
    """A tar header that is checked. tarfile ends at a corrupt one, and trusts sizes."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        offset = archive.offset
        try:
            member = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise CorruptData(f"{error} at byte {offset:,}") from None
        except (ValueError, IndexError, OverflowError, RecursionError):
            raise CorruptData(f"invalid extended header at byte {offset:,}") from None
        if not (offset < archive.offset < MAX_FILE_BYTES and _is_possible(member)):
            raise CorruptData(f"impossible size at byte {offset:,}")
        return member

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads an extended header whole."""
        is_extended = self.type in b"LKxXg"
        if not 0 <= self.size <= (MAX_EXTENDED_HEADER_BYTES if is_extended else MAX_FILE_BYTES):
            raise CorruptData(f"impossible size at byte {self.offset:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


def _is_possible(member: Any) -> bool:
    if member.sparse is None:
        return bool(member.size >= 0)
    edges = [edge for start, size in member.sparse if size for edge in (start, start + size)]
    edges = [0, *edges, member.size, MAX_SPARSE_FILE_BYTES]
    return edges == sorted(edges)


def compression_of(file: IO[bytes]) -> str:
    head = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if head[257:262] == b"ustar":
        return ""
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), "")


def decompressed(file: IO[bytes], compression: str) -> Any:
    if compression == "zstd":
        raise CorruptData("zstd is not supported; store the shard plain, or with gzip")
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](file) if compression else file


def _members(archive: Any) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    while (member := archive.next()) is not None:
        archive.members.clear()  # it would keep them all
        name = member.name
        found = _KEY_AND_FIELD.fullmatch(name)
        strays = (is_stray(part) for part in name.split("/") if part not in (".", ".."))
        is_file = member.isreg() or member.islnk()
        if found and is_file and not _METADATA.match(name) and not any(strays):
            yield found[1], found[2].lower(), member


def _open(file: Any) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader, encoding="utf-8")


def index(file: IO[bytes]) -> Arrays:
    """Sample i lies between bounds[i] and bounds[i + 1] of the uncompressed archive."""
    if not file.read(1):
        raise CorruptData("the file is empty")
    file.seek(0)
    compression = compression_of(file)
    stream = decompressed(file, compression)
    bounds = array("q")
    fault = ""
    scattered = ""
    is_unterminated = False
    first_fields: dict[str, str] = {}
    fields: set[str] = set()  # of the current sample
    usual_fields: set[str] = set()  # that every sample before it has
    try:
        archive = _open(stream)
        last = None
        end = 0
        for key, field, member in _members(archive):
            if key != last:
                bounds.append(member.offset)
                usual_fields = fields if len(bounds) == 2 else usual_fields & fields
                fields = set()
                if first_fields.setdefault(key, field) != field:
                    scattered = key
            fields.add(field)
            last = key
            end = archive.offset
        # A compressed stream has an end of its own, which shows that nothing was cut off.
        is_unterminated = not compression and stream.tell() == archive.offset
        if is_unterminated and (lacking := usual_fields - fields):
            raise CorruptData(f"it has no end blocks, and sample {last!r} lacks {sorted(lacking)}")
        # This also reaches the checksum of a compressed stream.
        while rest := stream.read(1 << 20):
            if rest.strip(b"\0"):
                raise CorruptData(f"more data follows the end mark at byte {archive.offset:,}")
        bounds.append(end)
    except (*STREAM_ERRORS, OSError) as error:
        if getattr(error, "errno", None):
            raise
        # The last sample begun may lack files, so its start serves as the end.
        fault = f"the archive is truncated or corrupt ({cause(error)})"
        if compression and not isinstance(error, EOFError):
            # Only the checksum at the end could vouch for what came before.
            del bounds[:]
    return {
        "bounds": np.array(bounds or [0], np.int64),
        "compression": np.array(compression),
        "fault": np.array(fault),
        "scattered": np.array(scattered),
        "is_unterminated": np.array(is_unterminated and not fault),
    }


def parse_sample(data: bytes, url: str) -> dict[str, Any]:
    sample: dict[str, Any] = {}
    try:
        archive = _open(io.BytesIO(data + bytes(tarfile.BLOCKSIZE)))
        for key, field, member in _members(archive):
            sample = sample or {"__key__": key, "__url__": url}
            if key != sample["__key__"] or archive.offset > len(data):
                raise CorruptData("the archive has changed since the reader was made")
            if field in sample:
                raise CorruptData(f"the sample has two files named {member.name!r}")
            if member.islnk():
                raise CorruptData(
                    f"{member.name!r} is a hard link; make the archive with --hard-dereference"
                )
            content = archive.extractfile(member) if member.issparse() else None
            start = member.offset_data
            sample[field] = content.read() if content else data[start : start + member.size]
    except tarfile.TarError as error:
        raise CorruptData(f"the archive is corrupt or has changed ({cause(error)})") from None
    if not sample:
        raise CorruptData("the archive has changed since the reader was made")
    return sample
