"""Optional packages are imported on first use, and their absence names the extra to install."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This reader needs {module}, which is not installed. In stoker's source folder, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
