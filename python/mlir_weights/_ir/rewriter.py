"""Edits to a module and its records, which are committed together or not at all."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource, materialize
from .._arrays.replay import ReplayedTensor
from .._gc import pause_gc
from .._hosts.editor import CallList, Handle, Use
from .._hosts.traversal import downcast_attribute, get_children, get_named_attributes
from .index import WeightIndex, get_operation, get_top_operation
from .metadata import FORMAT_1_NAME, METADATA_NAME, Metadata, encode_metadata
from .records import Record, Stage, append_stage, get_default_record, list_input_names, list_members
from .types import Cache, TensorType


def _run_calls(calls: Iterable[tuple[Any, ...]]) -> None:
    """Loop natively: Python handles signals only between bytecodes, so none splits the batch."""
    deque(itertools.starmap(operator.call, calls), maxlen=0)


class Rewriter(WeightIndex):
    """Each edit is logged for `roll_back`. Erasures cannot be undone, so `commit` does them."""

    def __init__(self, module: Any, table: _native.BlobTable | None = None) -> None:
        super().__init__(module, table)
        # The operations that a transform may change; None for all.
        self.scope: set[Handle] | None = None
        self.parsed_types = Cache(self.editor.parse_type)
        self.parsed_attributes = Cache(self.editor.parse_attribute)
        self.type_texts = texts = Cache(self.editor.format_type)
        descriptions = self.descriptions
        # None for all but a ranked tensor with a static shape and no encoding.
        self.plain_types = Cache[Handle, TensorType | None](
            lambda h: descriptions[h] if str(descriptions[h]) == texts[h] else None
        )
        self._suffix_counts = Counter[tuple[str, str]]()
        self._undo_log: CallList = []
        self._erasures: CallList = []
        self._argument_erasures: CallList = []
        self._erase_operation = self.editor.erase_operation
        self._set_attribute = self.editor.set_attribute

    def set_attribute(self, op: Handle, name: str, value: Handle | None) -> None:
        self.replace_attribute(op, name, self.editor.get_attribute(op, name), value)

    def replace_attribute(self, op: Handle, name: str, old: Handle, new: Handle) -> None:
        """As `set_attribute`, without the look-up of `old`."""
        self._undo_log.append((self._set_attribute, op, name, old))
        self._set_attribute(op, name, new)

    def set_type(self, value: Handle, type_: Handle) -> None:
        self._undo_log.append((self.editor.set_type, value, self.editor.get_type(value)))
        self.editor.set_type(value, type_)

    def redirect_uses(self, uses: list[Use], old: Handle, new: Handle) -> None:
        self._undo_log.append((self.editor.set_operands, uses, old))
        self.editor.set_operands(uses, new)

    def replace_value(self, old: Handle, new: Handle) -> None:
        self.redirect_uses(self.editor.get_uses(old), old, new)

    def create_operation(
        self,
        name: str,
        result_types: Sequence[Handle],
        operands: Sequence[Handle],
        attributes: dict[str, Handle],
        anchor: Handle,
        *,
        is_after: bool = True,
    ) -> Handle:
        """Insert an operation next to `anchor`, with its location."""
        return self.editor.create_operation(
            name,
            result_types,
            operands,
            attributes,
            anchor,
            is_after,
            self._undo_log,
            self._erase_operation,
        )

    def append_argument(self, op: Handle, type_: Handle) -> Handle:
        return self.editor.append_argument(op, type_, self._undo_log, self.editor.erase_argument)

    def erase_operation(self, op: Handle) -> None:
        """Erase `op` on commit. Its users must be erased first."""
        self._erasures.append((self._erase_operation, op))

    def erase_arguments(self, op: Handle, indices: Iterable[int]) -> None:
        """Erase arguments of the entry block on commit."""
        erase, block = self.editor.erase_argument, self.editor.get_entry_block(op)
        self._argument_erasures += [
            (erase, block, index) for index in sorted(indices, reverse=True)
        ]

    def compute_blob(self, source: TensorSource) -> _native.Tensor:
        if isinstance(source, ReplayedTensor):
            return source.materialize(self.resources.convert_for_blob)
        return materialize(source)

    def create_resource(
        self, source: TensorSource | None, name: str, types: list[Handle]
    ) -> list[Handle]:
        """Create one resource, as an attribute of each of `types`. None only declares it."""
        if source is not None and (self.deferred_data is None or not source.size):
            return self.resources.create_resource(self.compute_blob(source), name, types)
        attributes = self.resources.declare_resource(name, types)
        if source is not None and self.deferred_data is not None:
            self.deferred_data |= dict.fromkeys(attributes, source)
        return attributes

    def replace_resource(self, weight: int, attributes: list[Handle]) -> None:
        """On commit, replace each attribute of `weight` wherever it is used."""
        for old, new in zip(self.resources.get_attributes(weight), attributes, strict=True):
            self.resources.replace_attribute(old, new)

    @functools.cached_property
    def used_names(self) -> set[str]:
        """Every name that supplies any weight."""
        names = {*self.names, *self.parameters, *map(_native.decode_name, self.opaque_keys)}
        for item in self.records.items():
            for member in list_members(*item):
                names.update(list_input_names(*member))
        return names

    def reserve_suffix(self, names: list[str], suffix: str) -> str:
        """Extend `suffix` until it makes each of `names` an unused name."""
        used, key = self.used_names, (names[0], suffix)
        while True:
            count = self._suffix_counts[key]
            self._suffix_counts[key] += 1
            numbered = f"{suffix}_{count}" if count else suffix
            if used.isdisjoint(extended := [name + numbered for name in names]):
                used.update(extended)
                return numbered

    def set_record(self, name: str, record: Record) -> None:
        if record == get_default_record(name):
            self.records.pop(name, None)
        else:
            self.records[name] = record

    def derive_weight(self, name: str, stage: Stage, *, keeps_original: bool = False) -> str:
        """Record a weight that `stage` makes of another, and return its name.

        A stage with a suffix renames the weight. It needs one if the original stays in use.
        """
        record = self.get_record(name)
        if stage.suffix:
            names = [member for member, _ in list_members(name, record)]
            stage = Stage(stage[0], stage[1], self.reserve_suffix(names, stage.suffix))
            if not keeps_original:
                self.records.pop(name, None)
        self.records[name + stage.suffix] = append_stage(record, stage)
        return name + stage.suffix

    def _replace_nested(self, attribute: Any, cache: dict[Any, Any]) -> Any:
        editor, ir = self.editor, self.ir
        if attribute is None:
            raise ValueError("cannot rebuild an attribute that holds a dense<> of complex numbers")
        if (new := self.resources.get_replacement(editor.unwrap(attribute))) is not None:
            return editor.wrap_attribute(new)
        if attribute not in cache:
            items = [self._replace_nested(item, cache) for item in get_children(ir, attribute)]
            if not items:
                return attribute
            if isinstance(attribute, ir.ArrayAttr):
                cache[attribute] = ir.ArrayAttr.get(items, self.op.context)
            else:
                names = [name for name, _ in get_named_attributes(ir, attribute)]
                cache[attribute] = ir.DictAttr.get(
                    dict(zip(names, items, strict=True)), self.op.context
                )
        return cache[attribute]

    def _apply_replacements(self) -> None:
        self.resources.bind_staged()
        if not self.resources.has_replacements():
            return
        self._undo_log.append((self.resources.apply_replacements, True))
        self.resources.apply_replacements(False)
        cache: dict[Any, Any] = {}
        for op, name, container in self.resources.list_nested_uses():
            wrapped = downcast_attribute(self.ir, self.editor.wrap_attribute(container))
            self.set_attribute(op, name, self.editor.unwrap(self._replace_nested(wrapped, cache)))

    def write_metadata(self, op: Handle, metadata: Metadata) -> None:
        """Store `metadata` on `op`, and on no other operation under the root."""
        text = encode_metadata(metadata)
        for other in self.metadata_ops:
            if other != op and (op == self.top or other != self.top):
                self.set_attribute(other, METADATA_NAME, None)
        if self.has_format_1 and op == self.top:
            self.set_attribute(op, FORMAT_1_NAME, None)
            if not self._drop_format_1_location():
                text = text or '{"version":2}'  # It takes precedence over the location.
        if text or op in self.metadata_ops:
            self.set_attribute(op, METADATA_NAME, text and self.editor.create_string(text))

    def _drop_format_1_location(self) -> bool:
        location = self.top_op.location
        if FORMAT_1_NAME not in str(location):
            return True
        if not getattr(location, "name_str", "").startswith(FORMAT_1_NAME):
            return False  # MLIR 19 can neither take a location apart nor set one.
        self._undo_log.append((setattr, self.top_op, "location", location))
        self.top_op.location = location.child_loc
        return True

    def verify_operation(self, op: Any) -> None:
        try:
            op.verify()
        except self.ir.MLIRError as error:
            raise ValueError(
                f"the module is unchanged, as it does not verify: {error!s:.400}"
            ) from None

    def commit(self, *, verify: Any = None) -> None:
        """Apply the staged replacements, store the records, and erase what was marked.

        `verify` is an operation that must be valid if anything has changed.
        """
        self._apply_replacements()
        if verify is not None and not self._undo_log and not self._erasures:
            return
        key_names = self.resources.get_key_names()
        is_partial = self.root != self.top
        self.metadata.key_names = self.metadata.key_names | key_names if is_partial else key_names
        self.write_metadata(self.top, self.metadata)
        if verify is not None:
            self.verify_operation(verify)
        _run_calls([*self._erasures, *self._argument_erasures, (self._undo_log.clear,)])

    def roll_back(self) -> None:
        """Undo the edits, unless they were committed."""
        _run_calls([*reversed(self._undo_log), (self._undo_log.clear,)])


@pause_gc()
def rewrite_module[Result](
    module: Any, edit: Callable[[Rewriter], Result], *, verify: bool = True
) -> Result:
    """Run `edit` on the operations under `module`, as one transaction.

    The index covers the outermost operation, as weights and symbols may be used anywhere in it.
    """
    op = get_operation(module)
    rewriter = Rewriter(get_top_operation(op))
    if (root := rewriter.editor.unwrap(op)) != rewriter.top:
        rewriter.scope = set(rewriter.editor.list_operations(root))
    try:
        result = edit(rewriter)
        rewriter.commit(verify=op if verify else None)
    finally:
        rewriter.roll_back()
    return result
