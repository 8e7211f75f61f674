"""The types in public signatures. Each host has its own classes, so those are protocols."""

from __future__ import annotations

import os
from collections.abc import Buffer, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np


class Context(Protocol):
    """An `ir.Context` of any host."""

    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: Any) -> Any: ...


class Type(Protocol):
    """An `ir.Type` of any host."""

    @property
    def context(self) -> Any: ...


class Attribute(Protocol):
    """An `ir.Attribute` of any host."""

    @property
    def context(self) -> Any: ...
    @property
    def type(self) -> Any: ...


class Module(Protocol):
    """An `ir.Module`, `ir.Operation` or `ir.OpView` of any host."""

    @property
    def context(self) -> Any: ...
    @property
    def operation(self) -> Any: ...


class SupportsDLPack(Protocol):
    """A DLPack producer, such as a torch, JAX or MLX tensor, or a `Tensor`."""

    def __dlpack__(self) -> Any: ...


class Donated(Protocol):
    """An array that `donatable` has marked."""

    def consume(self) -> None: ...


class FrameworkDType(Protocol):
    """A dtype object that prints as its name, such as `torch.bfloat16`."""

    def __str__(self) -> str: ...


type Array = np.ndarray[Any, Any] | np.generic | SupportsDLPack | Buffer | Attribute | Donated
type ArrayTree = Array | Mapping[Any, ArrayTree] | Sequence[ArrayTree]
type DType = str | np.dtype[Any] | type | Type | FrameworkDType
type Overflow = Literal["raise", "saturate", "ieee"]
type StrPath = str | os.PathLike[str]
type Checkpoint = Mapping[str, ArrayTree] | Sequence[ArrayTree] | StrPath
type Rename = Mapping[str, str] | Callable[[str], str | None]
