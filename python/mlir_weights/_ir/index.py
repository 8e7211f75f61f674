"""One scan of a module: its weights by name, with their types, data and records."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from .. import _native
from .._arrays.lazy import TensorSource
from .._arrays.replay import conform_tensor
from .._hosts.editor import Handle, create_editor
from .._hosts.traversal import downcast_attribute, iterate_leaves
from .constant_ops import CONSTANT_OPS
from .metadata import FORMAT_1_NAME, METADATA_NAME, Metadata, decode_metadata, migrate_format_1
from .records import Record, Stage, append_stage, get_default_record
from .types import Cache, TensorType, describe_type

# MLIR's printer gives this key to every resource that it omits, and IREE matches it exactly.
ELIDED_NAME = "__elided__"
STRING_PATTERN = r'"(?:[^"\\]|\\.)*"'

_SCAN_OPTIONS = _native.ScanOptions(
    [(name, spec.attribute_names) for name, spec in CONSTANT_OPS.items()], METADATA_NAME
)
_PARAMETER_PATTERN = rf"#\w+\.parameter\.named<(?:{STRING_PATTERN}::)?({STRING_PATTERN})"
_deferred_data: ContextVar[dict[Handle, TensorSource] | None] = ContextVar("data", default=None)


class Parameter(NamedTuple):
    """An operation whose value is an IREE parameter."""

    op: Handle
    attribute_name: str
    type: Handle


@contextlib.contextmanager
def defer_data() -> Iterator[None]:
    """Within this scope, new data is not computed: resources are declared, and a save streams it.

    It is for a caller that saves and drops the module before the scope ends.
    """
    token = _deferred_data.set({})
    try:
        yield
    finally:
        _deferred_data.reset(token)


def get_operation(module: Any) -> Any:
    if not hasattr(module, "operation"):
        raise TypeError(
            f"expected an MLIR Module, Operation or OpView, got {type(module).__name__}"
        )
    return module.operation


def get_top_operation(op: Any) -> Any:
    while (parent := op.parent) is not None:
        op = parent
    return op


class WeightIndex:
    """A weight is a resource blob, identified by its position in `names`."""

    def __init__(self, module: Any, table: _native.BlobTable | None = None) -> None:
        self.op = get_operation(module)
        self.top_op = get_top_operation(self.op)
        self.ir: Any = _native.get_bindings(self.op)
        self.editor = editor = create_editor(self.op)
        self.root, self.top = editor.unwrap(self.op), editor.unwrap(self.top_op)
        self.resources = _native.ResourceIndex(self.op, _SCAN_OPTIONS, table)
        self.deferred_data = _deferred_data.get()
        self.descriptions = Cache[Handle, TensorType | None](
            lambda type_: describe_type(editor.wrap_type(type_))
        )
        self.metadata_ops = [op for op, _, _ in self.resources.list_metadata()]
        self.metadata = self._read_metadata()
        self.records = self.metadata.records
        self.names = self.resources.assign_names(self.metadata.key_names)
        if self.records:
            self._reconcile_records()

    def _read_metadata(self) -> Metadata:
        editor, metadata = self.editor, Metadata()
        if self.root != self.top and editor.get_attribute(self.top, METADATA_NAME) is not None:
            self.metadata_ops.insert(0, self.top)
        for op in self.metadata_ops:
            decode_metadata(editor.read_string(editor.get_attribute(op, METADATA_NAME)), metadata)
        attribute = editor.get_attribute(self.top, FORMAT_1_NAME)
        text = (
            str(self.top_op.location) if attribute is None else editor.format_attribute(attribute)
        )
        self.has_format_1 = FORMAT_1_NAME in text
        if self.has_format_1 and not self.metadata_ops:
            metadata.records = migrate_format_1(text)
        return metadata

    def _reconcile_records(self) -> None:
        """Account for resources that other passes have erased or added."""
        names = set(self.names)
        for name, record in list(self.records.items()):
            if record.storage == "resource":
                if name not in names and self.root == self.top:
                    del self.records[name]
            elif name in names:
                # A resource has taken the name. One tensor then supplies both weights.
                self.records[name] = Record(record.origin, record.aliases)
                if record.storage == "inline" and record.type:
                    stage = Stage(record.type, (), ".inline")
                    moved = append_stage(record, stage)._replace(digest=record.digest)
                    self.records[name + stage.suffix] = moved

    def get_record(self, name: str) -> Record:
        return self.records.get(name) or get_default_record(name)

    def get_type_handles(self, weight: int) -> list[Handle]:
        return list(map(self.editor.get_attribute_type, self.resources.get_attributes(weight)))

    def get_types(self, weight: int) -> list[TensorType]:
        """The type of each attribute of a weight; empty unless one array can fill them all."""
        handles = self.get_type_handles(weight)
        types = [type_ for handle in handles if (type_ := self.descriptions[handle])]
        if len(handles) == 1 or (
            len(types) == len(handles) and len({t.nbytes for t in types}) == 1
        ):
            return types
        return []

    def format_types(self, weight: int) -> str:
        return " and ".join(map(self.editor.format_type, self.get_type_handles(weight)))

    def get_deferred(self, weight: int) -> TensorSource | None:
        if not self.deferred_data:
            return None
        return self.deferred_data.get(self.resources.get_attributes(weight)[0])

    def has_data(self, weight: int) -> bool:
        return self.resources.get_size(weight) is not None or self.get_deferred(weight) is not None

    def get_source(self, weight: int, type_: Handle | None = None) -> TensorSource:
        """The data of a weight, as one of its types. Raises ValueError if it has none that fits."""
        type_ = self.get_type_handles(weight)[0] if type_ is None else type_
        if (source := self.get_deferred(weight)) and (description := self.descriptions[type_]):
            return conform_tensor(
                source, description.shape, description.element, self.names[weight]
            )
        return self.resources.view_weight(weight, type_)

    def find_source(self, weight: int, type_: Handle | None = None) -> TensorSource | None:
        try:
            return self.get_source(weight, type_)
        except (ValueError, TypeError):
            return None

    @functools.cached_property
    def opaque_keys(self) -> set[str]:
        """The keys inside other dialects' attributes, which we cannot rebuild."""
        return self.resources.find_opaque_keys()

    @functools.cached_property
    def opaque_weights(self) -> set[int]:
        by_key = self.resources.get_weights_by_key() if self.opaque_keys else {}
        return {by_key[key] for key in self.opaque_keys if key in by_key}

    def iterate_uses(self) -> Iterator[tuple[Handle, int]]:
        """Each operation that holds a resource, with the weight."""
        find_weight, editor = self.resources.find_weight, self.editor
        for op, _, attribute in self.resources.list_direct_uses():
            if (weight := find_weight(attribute)) is not None:
                yield op, weight
        for op, _, container in self.resources.list_nested_uses():
            wrapped = downcast_attribute(self.ir, editor.wrap_attribute(container))
            for leaf in iterate_leaves(self.ir, wrapped):
                if leaf is not None and (weight := find_weight(editor.unwrap(leaf))) is not None:
                    yield op, weight

    @functools.cached_property
    def use_counts(self) -> Counter[int]:
        return Counter([*(weight for _, weight in self.iterate_uses()), *self.opaque_weights])

    @functools.cached_property
    def parameters(self) -> dict[str, list[Parameter]]:
        """The IREE parameters, by key. Those of other exporters have no record."""
        editor, found = self.editor, dict[str, list[Parameter]]()
        for op, name, attribute in self.resources.list_opaque_constants():
            if match := re.match(_PARAMETER_PATTERN, editor.format_attribute(attribute)):
                parameter = Parameter(op, name, editor.get_attribute_type(attribute))
                found.setdefault(_native.unquote_key(match[1]), []).append(parameter)
        return found
