"""Statically shaped types, as plain values."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _native
from .._arrays.replay import Shape


class TensorType(NamedTuple):
    shape: Shape
    # As MLIR prints it. `si8` and `i8` differ here, but are one element type of an array.
    spelling: str

    @property
    def element(self) -> str:
        return _native.get_element_type(self.spelling)[0]

    @property
    @functools.lru_cache(1024)  # noqa: B019 - a value type, which holds no resources
    def nbytes(self) -> int:
        return math.prod(self.shape) * ((_native.get_element_type(self.spelling)[2] + 7) // 8)

    def to_signless(self) -> TensorType:
        return TensorType(self.shape, re.sub(r"^[su](?=i\d)", "", self.spelling))

    def format_vtensor(self) -> str:
        return f"!torch.vtensor<[{','.join(map(str, self.shape))}],{self.spelling}>"

    @functools.lru_cache(1024)  # noqa: B019
    def __str__(self) -> str:
        return f"tensor<{'x'.join([*map(str, self.shape), self.spelling])}>"


def describe_type(type_: Any) -> TensorType | None:
    """Describe one of a host's types; None if no array can hold its values."""
    if (description := _native.describe_type(type_)) is None:
        return None
    return TensorType(description[0], str(type_.maybe_downcast().element_type))


def format_string(text: str) -> str:
    """`text` as an MLIR string literal."""
    token = _native.quote_key(text)
    return token if token.startswith('"') else f'"{token}"'


def is_float(element: str) -> bool:
    return _native.get_element_type(element)[3]


def get_bit_width(element: str) -> int:
    return _native.get_element_type(element)[2]


class Cache[Key, Value](dict[Key, Value]):
    """Computes each missing entry once. Unlike `functools.cache`, it forms no reference cycle."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self._compute(key)
        return value
