"""Checks the options that several transforms share."""

from __future__ import annotations

import fnmatch
import operator
import re
from collections.abc import Callable, Iterable

from .. import _native
from .._arrays.replay import INFINITY_BITS
from .._ir.records import list_input_names, list_members
from .._ir.rewriter import Rewriter


def check_size(name: str, size: int) -> None:
    if isinstance(size, bool) or not hasattr(size, "__index__") or operator.index(size) < 0:
        raise ValueError(f"{name}= must be a number of bytes, got {size!r}")


def parse_narrow_dtype(dtype: object) -> str:
    if (element := _native.get_element_type(dtype)[0]) not in INFINITY_BITS:
        raise ValueError(f"weights are stored as bf16 or f16, not as {element}")
    return element


def compile_exclusions(exclude: str | Iterable[str]) -> Callable[[Rewriter, int], bool]:
    """Return a test of whether a glob pattern matches any name of a weight."""
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude= must hold glob patterns, got {patterns!r:.200}")
    expression = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")

    def is_excluded(rewriter: Rewriter, weight: int) -> bool:
        name = rewriter.names[weight]
        members = list_members(name, rewriter.get_record(name))
        return any(
            each in patterns or expression.match(each)
            for member in members
            for each in list_input_names(*member)
        )

    return is_excluded
