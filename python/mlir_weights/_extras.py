"""Optional packages, imported on first use."""

from __future__ import annotations

import importlib
from typing import Any


def import_optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, which is not installed. "
            f"Install it with: pip install 'mlir-weights[{extra}]'",
            name=error.name,
        ) from error
