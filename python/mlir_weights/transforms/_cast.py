"""Stores weights in 16 bits, and widens them again where they are used."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Iterable

from .. import _native
from .._arrays.lazy import TensorSource
from .._arrays.replay import RangeError, ReplayedTensor, Step
from .._hosts.editor import Handle
from .._ir.constants import Constant, ProducerFinder, find_constants, get_result_type
from .._ir.records import Stage
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import Cache, TensorType
from .._types import DType, Module
from ._operations import insert_cast
from ._options import check_size, compile_exclusions, parse_narrow_dtype
from ._scales import is_scale

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))

# A constant, and the operations that yield its value.
type Candidate = tuple[Constant, list[Handle]]


class Caster:
    """Narrows constants to `element`."""

    def __init__(self, rewriter: Rewriter, element: str) -> None:
        self._rewriter, self._element = rewriter, element
        self._steps = (Step("cast", element, "range"),)
        parsed_types = rewriter.parsed_types
        self._narrow_types = Cache[TensorType, Handle](
            lambda type_: parsed_types[str(TensorType(type_.shape, element))]
        )
        self.warnings: list[str] = []

    def find_candidates(
        self, min_bytes: int, exclude: str | Iterable[str] | None
    ) -> list[list[Candidate]]:
        """The f32 and f64 constants that may be narrowed, grouped by their data."""
        rewriter, finder = self._rewriter, ProducerFinder(self._rewriter)
        is_excluded = None if exclude is None else compile_exclusions(exclude)
        is_eligible = Cache[TensorType, bool](
            lambda t: t.spelling in ("f32", "f64") and t.nbytes >= max(min_bytes, 1)
        )
        groups: dict[object, list[Candidate]] = {}
        scales = set()
        for constant in find_constants(rewriter, dense=True):
            if (
                not is_eligible[constant.type]
                or (producers := finder.find_producers(constant)) is None
            ):
                continue
            weight = constant.weight
            key = constant.attribute if weight is None else (weight, constant.type.spelling)
            if is_excluded is None:
                for producer in producers:
                    if is_scale(rewriter, rewriter.editor.get_results(producer)[0]):
                        scales.add(key)
            elif weight is not None and is_excluded(rewriter, weight):
                continue
            groups.setdefault(key, []).append((constant, producers))
        return [group for key, group in groups.items() if key not in scales]

    def _narrow_data(self, source: TensorSource, name: str) -> TensorSource:
        narrowed = ReplayedTensor(source, source.shape, self._steps, name)
        if self._rewriter.deferred_data is None:
            return self._rewriter.compute_blob(narrowed)
        deque(narrowed.iterate_chunks(), maxlen=0)  # This only checks the range.
        return narrowed

    def _narrow_dense(self, constant: Constant) -> dict[Handle, Handle]:
        rewriter = self._rewriter
        source = rewriter.resources.view_dense(constant.attribute)
        tensor = ReplayedTensor(source, source.shape, self._steps, "").materialize()
        attribute = _native.create_dense(tensor, None, None, rewriter.op.context, "raise")
        return {constant.type_handle: rewriter.editor.unwrap(attribute)}

    def _narrow_weight(self, weight: int, group: list[Candidate]) -> dict[Handle, Handle]:
        """Return the new attribute for each old type; nothing if the blob does not fit its type."""
        rewriter, first = self._rewriter, group[0][0]
        types = {constant.type_handle: constant.type for constant, _ in group}
        if len(types) > 1 and len({each.nbytes for each in types.values()}) > 1:
            return {}
        name, source = rewriter.names[weight], rewriter.find_source(weight, first.type_handle)
        if source is not None:
            source = self._narrow_data(source, name)
        elif rewriter.has_data(weight):
            return {}
        is_shared = len(group) < rewriter.use_counts[weight]
        # Two stages of one name and type could not be told apart.
        stages = rewriter.get_record(name).stages
        is_ambiguous = stages and any(s.input_type.spelling == self._element for s in stages)
        stage = Stage(
            first.type, self._steps, f".{self._element}" if is_shared or is_ambiguous else ""
        )
        name = rewriter.derive_weight(name, stage, keeps_original=is_shared)
        narrow_types = [self._narrow_types[each] for each in types.values()]
        return dict(zip(types, rewriter.create_resource(source, name, narrow_types), strict=True))

    def narrow_group(self, group: list[Candidate]) -> int:
        """Return how many constants were narrowed, which is all of them or none."""
        rewriter, editor, first = self._rewriter, self._rewriter.editor, group[0][0]
        weight = first.weight
        try:
            attributes = (
                self._narrow_dense(first) if weight is None else self._narrow_weight(weight, group)
            )
        except RangeError as error:
            location = editor.wrap_operation(first.op).location
            subject = (
                f"the constant at {location}" if weight is None else repr(rewriter.names[weight])
            )
            self.warnings.append(f"{subject} stays {first.type.spelling}: {error.reason}")
            return 0
        for constant, producers in group if attributes else ():
            spec, narrow_type = constant.spec, TensorType(constant.type.shape, self._element)
            rewriter.set_attribute(
                constant.op, constant.attribute_name, attributes[constant.type_handle]
            )
            if spec.load_names:
                rewriter.set_attribute(
                    constant.op, "type", rewriter.parsed_attributes[str(narrow_type)]
                )
            result_type = get_result_type(rewriter, spec, narrow_type)
            for producer in producers:
                [value] = editor.get_results(producer)
                uses, wide_type = editor.get_uses(value), editor.get_type(value)
                rewriter.set_type(value, result_type)
                widened = insert_cast(
                    rewriter, spec.dialect, value, wide_type, constant.type.spelling, producer
                )
                rewriter.redirect_uses(uses, value, widened)
        return len(group) if attributes else 0

    def emit_warnings(self) -> None:
        """Called before the commit, so that a warning that is an error changes nothing."""
        for message in self.warnings:
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def cast(
    module: Module,
    dtype: DType,
    *,
    min_bytes: int = 1024,
    exclude: str | Iterable[str] | None = None,
) -> int:
    """Store f32 and f64 constants as bf16 or f16, and widen each again before its use.

    Signatures and arithmetic stay as they were. A constant in which a finite value would
    overflow, or whose values would all underflow, is skipped with a `RuntimeWarning`.

    Args:
        module: A module or any operation.
        dtype: bf16 or f16.
        min_bytes: Smaller constants are skipped.
        exclude: Glob patterns of the weights to skip. The default is the quantization
            scales.

    Returns:
        The number of constants that were changed.

    Raises:
        ValueError: An option is invalid, or the module does not verify. It is then unchanged.
    """
    check_size("min_bytes", min_bytes)
    element = parse_narrow_dtype(dtype)

    def cast_constants(rewriter: Rewriter) -> int:
        caster = Caster(rewriter, element)
        count = sum(map(caster.narrow_group, caster.find_candidates(min_bytes, exclude)))
        caster.emit_warnings()
        return count

    return rewrite_module(module, cast_constants)
