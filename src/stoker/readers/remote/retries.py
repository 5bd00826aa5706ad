"""Retries transient network failures, and raises permanent ones at once."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import TypeVar

from stoker.readers.errors import CorruptData, cause

_T = TypeVar("_T")

BACKOFF_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
_TRANSIENT_STATUSES = (408, 425, 429)
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown")
_SETUP_ERRORS = frozenset(
    {
        *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "InvalidURL"),
        *("ParamValidationError", "ClientConnectorCertificateError", "SSLCertVerificationError"),
        *("TooManyRedirects", "NonHttpUrlClientError", "InvalidRegionError", "ConfigParseError"),
        *("SSOError", "TokenRetrievalError", "InvalidConfigError", "ImportError"),
    }
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Not the global RNG, whose state belongs to the user's samples.
_jitter = random.SystemRandom()


def with_retries(request: Callable[[], _T]) -> _T:
    delays = iter(BACKOFF_SECONDS)
    while True:
        try:
            # A connection keeps the context that opened it, and through a loader's, the dataset.
            return Context().run(request)
        except Exception as error:
            _raise_if_permanent(error)
            delay = next(delays, None)
            if delay is None:
                *_, origin = _chain(error)
                raise ConnectionError(
                    f"{len(BACKOFF_SECONDS) + 1} attempts failed, the last with: {cause(origin)}"
                ) from error
        time.sleep(delay * _jitter.uniform(0.5, 1))


def _raise_if_permanent(error: Exception) -> None:
    """fsspec reports many failures as a missing file, so their causes decide."""
    if isinstance(error, CorruptData):
        raise error
    for link in _chain(error):
        # These are no fault of one file, and a ConnectionError is never put down to one.
        if not _SETUP_ERRORS.isdisjoint(kind.__name__ for kind in type(link).__mro__):
            raise ConnectionError(cause(link)) from error
        if isinstance(link, OSError) and link.errno in _NO_ROOM:
            raise ConnectionError(
                f"the download does not fit in the temporary folder ({cause(link)}); "
                "set TMPDIR to one with more room"
            ) from error
        status = _status(link)
        if status is None:
            continue
        if status >= 500 or status in _TRANSIENT_STATUSES:
            return
        kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
        raise kinds.get(status, OSError)(f"the server answered {status} ({cause(link)})") from error
    *_, origin = _chain(error)
    if isinstance(origin, FileNotFoundError | PermissionError) and origin.errno is not None:
        # From this machine, not the server: a file of credentials or certificates, or a firewall.
        raise ConnectionError(f"cannot connect: {origin}") from error
    if isinstance(origin, FileNotFoundError):
        raise FileNotFoundError("the server has no such file") from error
    if isinstance(origin, PermissionError):
        raise error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # botocore keeps what the connection raised as an argument.
        wrapped = getattr(error, "kwargs", None)
        wrapped = wrapped.get("error") if isinstance(wrapped, dict) else None
        error = error.__cause__ or (wrapped if isinstance(wrapped, BaseException) else None)


def _status(error: BaseException) -> int | None:
    """Of aiohttp's error or botocore's."""
    status = getattr(error, "status", None)
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        if response.get("Error", {}).get("Code") in _TRANSIENT_CODES:
            return 503
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) and status >= 400 else None
