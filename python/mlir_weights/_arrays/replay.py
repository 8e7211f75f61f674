"""The steps that lead from a checkpoint's tensor to a weight's stored bytes, and their replay."""

from __future__ import annotations

import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._native import Tensor
from .lazy import LazyTensor, TensorSource, iterate_chunks, materialize

type Shape = tuple[int, ...]
# Takes a tensor, an element type, an overflow mode and a name.
type Converter = Callable[[Tensor, str, str, str], Tensor]
# A size, and a stride in elements.
type _Factor = tuple[int, int]
# A strided view of a contiguous tensor: its offset, sizes and strides, in elements.
type _View = tuple[int, Shape, Shape]

INFINITY_BITS = {"bf16": 0x7F80, "f16": 0x7C00}
_MAGNITUDE_MASK = 0x7FFF
# In bf16 and f16, a magnitude below this has fewer significant bits than a normal bf16.
_UNDERFLOW_BITS = 0x80


class Step(NamedTuple):
    """One operation on a weight.

    Attributes:
        kind: "transpose", "slice", "reshape", "cast" or "bitcast".
        argument: The permutation; (start, size, step) for each axis; the shape; or the element
            type.
        check: What a cast rejects: "none"; "overflow", a finite value that would not stay finite;
            or "range", that and a tensor whose values would all underflow.
    """

    kind: str
    argument: Any
    check: str = "none"


class RangeError(ValueError):
    """A checked cast would lose a weight's values."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(
            f"cannot cast {name!r}: {reason}. Transform the module again, with it in exclude=."
        )
        self.reason = reason


def _split_factors(factors: list[_Factor], shape: Shape) -> list[list[_Factor]] | None:
    """Group `factors` by the axes of `shape`; None if an axis ends inside a factor."""
    queue: deque[_Factor] = deque()
    for size, stride in factors:
        if queue and queue[-1][1] == size * stride:
            size *= queue.pop()[0]
        if size != 1:
            queue.append((size, stride))
    axes: list[list[_Factor]] = []
    for remaining in shape:
        axes.append([])
        while remaining != 1:
            size, stride = queue.popleft()
            if size > remaining and size % remaining == 0:
                queue.appendleft((size // remaining, stride))
                size, stride = remaining, stride * (size // remaining)
            if remaining % size:
                return None
            axes[-1].append((size, stride))
            remaining //= size
    return axes


def _check_step(step: Step, shape: Shape) -> None:
    if step.kind == "reshape":
        is_valid = math.prod(step.argument) == math.prod(shape)
    elif step.kind == "transpose":
        is_valid = sorted(step.argument) == list(range(len(shape)))
    else:
        is_valid = step.kind == "slice" and is_in_bounds(step.argument, shape)
    if not is_valid:
        raise ValueError(f"the recorded {step!r:.200} does not apply to the shape {shape}")


def is_in_bounds(ranges: tuple[tuple[int, int, int], ...], shape: Shape) -> bool:
    return len(ranges) == len(shape) and all(
        start >= 0 and size > 0 and step > 0 and start + (size - 1) * step < limit
        for (start, size, step), limit in zip(ranges, shape, strict=True)
    )


@functools.lru_cache(1024)
def _plan_steps(
    shape: Shape, steps: tuple[Step, ...]
) -> tuple[tuple[_View, ...], tuple[Step, ...], Shape]:
    """Return the fewest strided passes, the elementwise steps, and the final shape.

    Elementwise steps commute with the others, so they run last, fused with the last pass.
    """
    views: list[_View] = []
    offset, factors = 0, [(math.prod(shape), 1)]

    def end_pass() -> None:
        nonlocal offset, factors
        views.append((offset, tuple(n for n, _ in factors), tuple(s for _, s in factors)))
        offset, factors = 0, [(math.prod(shape), 1)]

    is_moved = False
    for step in steps:
        if step.kind in ("cast", "bitcast"):
            continue
        _check_step(step, shape)
        if step.kind == "reshape":
            shape = step.argument
            continue
        is_moved = True
        sliced_axes = [
            i for i, n in enumerate(shape) if step.kind == "slice" and step.argument[i][1] != n
        ]
        while (axes := _split_factors(factors, shape)) is None or any(
            len(axes[i]) > 1 for i in sliced_axes
        ):
            end_pass()
        if step.kind == "transpose":
            axes, shape = [axes[i] for i in step.argument], tuple(shape[i] for i in step.argument)
        else:
            shape = tuple(size for _, size, _ in step.argument)
        for i in sliced_axes:
            (start, size, increment), stride = step.argument[i], axes[i][0][1]
            offset += start * stride
            axes[i] = [(size, stride * increment)]
        factors = [factor for axis in axes for factor in axis]
    if is_moved:
        end_pass()
    return tuple(views), tuple(s for s in steps if s.kind in ("cast", "bitcast")), shape


@functools.lru_cache(1024)
def _get_contiguous_strides(shape: Shape, item_size: int) -> Shape:
    return tuple(item_size * math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _apply_view(tensor: Tensor, view: _View) -> Tensor:
    item_size = tensor.nbytes // tensor.size
    if tensor._packed or tensor.strides != _get_contiguous_strides(tensor.shape, item_size):
        tensor = _native.convert(tensor, tensor._element)
    offset, sizes, strides = view
    return _native.restride(tensor, offset * item_size, sizes, [s * item_size for s in strides])


class ReplayedTensor(LazyTensor):
    """`source`, read as `shape` with `steps` applied."""

    def __init__(
        self,
        source: TensorSource,
        shape: Shape,
        steps: tuple[Step, ...],
        name: str,
    ) -> None:
        self._views, self._casts, self.shape = _plan_steps(shape, steps)
        self._element = self._casts[-1].argument if self._casts else source._element
        self._source, self._name = source, name

    def materialize(self, convert: Converter = _native.convert) -> Tensor:
        tensor, largest = self._apply_casts(self._apply_views(), convert)
        self._check_underflow(largest)
        if not self._casts or tensor.shape != self.shape:
            tensor = convert(tensor, self._element, "ieee", self._name)
            return _native.reinterpret(tensor, 0, self._element, self.shape)
        return tensor

    def iterate_chunks(self) -> Iterator[Tensor]:
        largest = 0
        for chunk in iterate_chunks(self._apply_views() if self._views else self._source):
            result, magnitude = self._apply_casts(chunk, _native.convert)
            largest = max(largest, magnitude)
            yield result
        self._check_underflow(largest)

    def _apply_views(self) -> Tensor:
        return functools.reduce(_apply_view, self._views, materialize(self._source))

    def _apply_casts(self, tensor: Tensor, convert: Converter) -> tuple[Tensor, int]:
        """Also return the bits of the largest magnitude after a checked cast; 0 if all are zero."""
        largest = 0
        for kind, element, check in self._casts:
            if kind == "bitcast":
                tensor = convert(tensor, tensor._element, "ieee", self._name)
                if tensor._element == "i1" and _native.find_largest_bits(tensor, 0xFF) > 1:
                    tensor = copy.deepcopy(tensor)  # This makes each byte 0 or 1.
                tensor = _native.reinterpret(tensor, 0, element, tensor.shape)
                continue
            source, tensor = (
                tensor,
                convert(tensor, element, "raise" if check == "overflow" else "ieee", self._name),
            )
            if check == "range":
                largest = _native.find_largest_bits(tensor, _MAGNITUDE_MASK)
                largest = largest or int(source.numpy().any())
                if largest >= INFINITY_BITS[element]:
                    self._check_overflow(source, tensor)
        return tensor, largest

    def _check_overflow(self, source: Tensor, result: Tensor) -> None:
        magnitudes = result.numpy().view(np.uint16) & _MAGNITUDE_MASK
        values = source.numpy()[magnitudes == INFINITY_BITS[result._element]]
        if (finite := values[np.isfinite(values)]).size:
            raise RangeError(self._name, f"{finite[0]} is too large for {result._element}")

    def _check_underflow(self, largest: int) -> None:
        if 0 < largest < _UNDERFLOW_BITS:
            raise RangeError(self._name, f"all of its values are too small for {self._element}")


def conform_tensor(source: TensorSource, shape: Shape, element: str, name: str) -> TensorSource:
    """Relabel `source` with a compatible type."""
    if source.shape == shape and source._element == element:
        return source
    steps = () if source._element == element else (Step("bitcast", element),)
    return ReplayedTensor(source, shape, steps, name)
