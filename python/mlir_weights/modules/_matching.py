"""Finds and checks the tensor of a checkpoint for each weight. It changes nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _native
from .._arrays.donation import DonatedDict, Donation
from .._arrays.lazy import TensorSource, get_identity, materialize
from .._arrays.replay import ReplayedTensor, Step, conform_tensor
from .._arrays.sources import flatten_arrays, get_source, get_sources
from .._arrays.tensor_map import TensorMap
from .._ir.index import WeightIndex
from .._ir.messages import MAX_MESSAGE_LENGTH, join_items, join_names, quote_name
from .._ir.records import (
    Input,
    Record,
    compute_digest,
    get_source_name,
    iterate_inputs,
    list_input_names,
    list_members,
)
from .._ir.types import TensorType, get_bit_width, is_float
from .._types import Checkpoint, Rename
from ..checkpoints._open import open_tensors
from ..checkpoints._quantization import dequantize_sources
from ..checkpoints._safetensors import can_store
from ._renaming import RenameFunction, infer_rename, to_rename_function

_MISSING_REMEDY = "Supply each weight; rename= maps names, and strict=False allows missing ones."
_TYPE_REMEDY = "Supply each with its shape and dtype; convert=True converts floats."


class TensorSet:
    """A checkpoint, or a user's container, as a flat mapping."""

    def __init__(
        self, tensors: Checkpoint, convert: bool, expected_names: Iterable[str] = ()
    ) -> None:
        container: Any = (
            open_tensors(tensors) if isinstance(tensors, str | os.PathLike) else tensors
        )
        self.donations: list[Donation] = []
        self.arrays: Mapping[str, Any]
        if isinstance(container, TensorMap):
            self.arrays = container if container.aliases else container.sources
        elif (
            isinstance(container, Mapping)
            and not isinstance(container, dict | DonatedDict)
            and (expected := list(expected_names))
            and all(name in container for name in expected)
        ):
            self.arrays = container  # It may load on access, so its other entries stay unread.
        elif isinstance(flat := flatten_arrays(container), Mapping):
            self.arrays = flat
        else:
            self.arrays = dict(flat)
            self.donations = [each for each in self.arrays.values() if isinstance(each, Donation)]
        self.is_file = hasattr(container, "dequantize")
        self._may_have_scales = not self.is_file
        # Quantized weights under their logical names, and all other tensors but the scales.
        self.dequantized: Mapping[str, Any] = {}
        if convert and self.is_file:
            self.dequantized = container.dequantize()
            if not self.dequantized.keys() <= self.arrays.keys():
                self.arrays = {**self.dequantized, **self.arrays}

    def consume_donations(self) -> None:
        for donation in self.donations:
            donation.consume()

    def convert_source(
        self, name: str, source: TensorSource, type_: TensorType
    ) -> TensorSource | None:
        """Dequantize or convert `source` to `type_`; None unless both are floats of one shape."""
        source = self.dequantized.get(name, source)
        shape, element = source.shape, type_.element
        if not is_float(source._element) or not is_float(element):
            return None
        if not _native.is_compatible(shape, element, type_.shape, element):
            return None
        if self._may_have_scales and get_bit_width(source._element) < 16:
            # A mapping has no configuration, so this raises if it finds scales.
            dequantize_sources(get_sources(dict(self.arrays)), None, "the mapping")
            self._may_have_scales = False
        if hasattr(source, "with_element"):
            dequantized: TensorSource = source.with_element(element, "raise")
            return dequantized
        return ReplayedTensor(source, shape, (Step("cast", element, "overflow"),), name)


class Matcher:
    def __init__(self, index: WeightIndex, tensors: Checkpoint, convert: bool) -> None:
        self.index, self._convert = index, convert
        self.tensors = TensorSet(tensors, convert, index.names)
        self.rename: RenameFunction | None = None
        self.missing: list[str] = []
        self.errors: list[str] = []
        self.match_count = 0

    def choose_rename(
        self,
        rename: Rename | None,
        list_required: Callable[[], list[str]],
        *,
        allows_subset: bool = False,
    ) -> None:
        index, arrays = self.index, self.tensors.arrays
        if rename is not None:
            self.rename = to_rename_function(rename)
        elif not any(name in arrays for name in index.names):

            def list_names(weight_names: Iterable[str]) -> list[list[str]]:
                members = (m for n in weight_names for m in list_members(n, index.get_record(n)))
                return [list_input_names(*member) for member in members]

            groups = list_names([*index.names, *index.records, *index.parameters])
            names = {name for group in groups for name in group}
            required = list_names(list_required())
            self.rename = infer_rename(names, required, arrays, allows_subset=allows_subset)

    def find_key(self, name: str) -> str | None:
        """The checkpoint's name for the input `name`; None if it has no such tensor."""
        key = self.rename(name) if self.rename else name
        return key if key in self.tensors.arrays else None

    def is_supplied(self, name: str, record: Record) -> bool:
        members = list_members(name, record)
        return any(self.find_key(each) for member in members for each in list_input_names(*member))

    def _match_input(self, key: str, inputs: list[Input]) -> tuple[object, TensorSource] | None:
        """Return an identity, and the stored values that the tensor `key` gives."""
        given = get_source(self.tensors.arrays[key], key)
        source: TensorSource | None
        for is_converted in (False, True) if self._convert else (False,):
            for input_ in inputs:
                type_ = input_.type
                if is_converted:
                    source = self.tensors.convert_source(key, given, type_)
                elif _native.is_compatible(given.shape, given._element, *type_):
                    source = given
                elif _is_raw_bytes(given, type_):
                    source = _native.reinterpret(materialize(given), 0, type_.element, type_.shape)
                else:
                    source = None
                if source is not None:
                    source = conform_tensor(source, type_.shape, type_.element, key)
                    if input_.steps:
                        source = ReplayedTensor(source, type_.shape, input_.steps, key)
                    return (get_identity(given), input_.steps), source
        expected = " or ".join(dict.fromkeys(str(input_.type) for input_ in inputs))
        self.report_mismatch(key, expected, given)
        return None

    def report_mismatch(self, key: str, expected: str, given: TensorSource) -> None:
        type_ = TensorType(given.shape, given._element)
        self.errors.append(f"{quote_name(key)} is {expected}, but was given {type_}")

    def resolve_weight(
        self,
        name: str,
        record: Record,
        types: Sequence[TensorType],
        get_digest: Callable[[], str | None] = lambda: None,
    ) -> TensorSource | None:
        """Return the stored values of a weight; None if it is absent or an error was noted.

        `get_digest` describes the current values, which merged weights that are absent keep.
        """
        results: dict[object, tuple[str, TensorSource]] = {}
        absent, error_count = [], len(self.errors)
        for member_name, member in list_members(name, record):
            by_key: dict[str, list[Input]] = {}
            for input_ in iterate_inputs(member_name, member, types):
                if (key := self.find_key(input_.name)) is not None:
                    by_key.setdefault(key, []).append(input_)
            if not by_key:
                absent.append(get_source_name(member_name, member))
            for key, inputs in by_key.items():
                self.match_count += 1
                if fitted := self._match_input(key, inputs):
                    results.setdefault(fitted[0], (key, fitted[1]))
        if not results or len(self.errors) > error_count:
            return None
        (key, source), *others = results.values()
        if others or absent:
            digest = compute_digest(source)
            for other_key, other in others:
                if compute_digest(other) != digest:
                    pair = f"{quote_name(key)} and {quote_name(other_key)}"
                    self.errors.append(f"{pair} are one weight in the module, but differ")
                    return None
            if absent and digest != (record.digest or get_digest()):
                self.errors.append(
                    f"{quote_name(key)} is merged with {join_names(absent)}, "
                    "so supply them together"
                )
                return None
        return source

    def require_weight(self, name: str, record: Record) -> None:
        if not self.is_supplied(name, record):
            self.missing.append(get_source_name(name, record))

    def check_unchanged(
        self,
        name: str,
        record: Record,
        types: Sequence[TensorType],
        digest: str | None,
        reason: str,
    ) -> None:
        """Note an error if new values are given for a weight that cannot take them."""
        if types:
            sources = [self.resolve_weight(name, record, types, lambda: digest)]
        else:  # Format 1 stored no type.
            keys = filter(None, map(self.find_key, list_input_names(name, record)))
            sources = [get_source(self.tensors.arrays[key], key) for key in keys]
            self.match_count += len(sources)
        if any(source is not None and compute_digest(source) != digest for source in sources):
            self.errors.append(f"{quote_name(get_source_name(name, record))} {reason}")

    def check_inline_weights(self) -> None:
        reason = "has other values inline in the IR, so attach before inlining or import again"
        for name, record in self.index.records.items():
            if record.storage == "inline":
                types = [record.type] if record.type else []
                self.check_unchanged(name, record, types, record.digest, reason)

    def raise_errors(self, action: str) -> None:
        index, arrays, errors = self.index, self.tensors.arrays, list(self.errors)
        remedy = _TYPE_REMEDY if any("was given" in each for each in errors) else ""
        names = [*index.names, *index.records]
        if self.missing:
            count = f"{len(self.missing)} weights: " if len(self.missing) > 1 else ""
            errors.insert(0, f"no tensor was given for {count}{join_names(self.missing)}")
            remedy = remedy or _MISSING_REMEDY
            if any(name.rpartition("_")[0] in arrays for name in self.missing):
                remedy = (
                    "MLIR's parser adds _1 to a name that its context already has: "
                    "parse in a new context, or use load()."
                )
        if arrays and not self.match_count and (errors or names):
            first = quote_name(next(iter(arrays)))
            if self.missing:
                errors.insert(1, f"no name matches, and the first given is {first}")
            elif not errors:
                errors.append(
                    f"no name matches: the first given is {first}, "
                    f"and the module's first is {quote_name(names[0])}"
                )
                remedy = "Pass rename= to map the names."
        if errors:
            prefix = f"cannot {action}: "
            length = MAX_MESSAGE_LENGTH - len(prefix) - len(remedy) - 2
            raise ValueError(f"{prefix}{join_items(errors, '; ', length)}. {remedy}".rstrip())


def _is_raw_bytes(source: TensorSource, type_: TensorType) -> bool:
    """A split stores a type that safetensors lacks as a vector of bytes."""
    is_bytes = source._element == "ui8" and source.shape == (type_.nbytes,)
    return is_bytes and not can_store(type_.element, type_.shape)
