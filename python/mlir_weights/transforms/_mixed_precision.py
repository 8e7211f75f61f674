"""Computes matrix products and convolutions on 16-bit operands."""

from __future__ import annotations

from collections.abc import Iterable

from .._hosts.editor import Handle
from .._ir.constants import ProducerFinder, find_constants
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType
from .._types import DType, Module
from ._cast import Caster
from ._iree_types import is_rejected_as_resource
from ._operations import (
    OPERATIONS,
    OpSpec,
    get_dialect,
    get_element,
    get_operation_name,
    insert_cast,
    replace_element,
)
from ._options import parse_narrow_dtype

# In these dialects a product's result has its operands' type, and the lowering accumulates in f32.
_SAME_TYPE_DIALECTS = ("torch", "onnx")
_COPY_SPEC = OpSpec("movement")


class _MixedPrecision:
    def __init__(self, rewriter: Rewriter, element: str) -> None:
        self._rewriter, self._editor, self._element = rewriter, rewriter.editor, element
        # The narrow value from which each f32 value was widened.
        self._narrow_values: dict[Handle, Handle] = {}
        self._truncated_values: dict[Handle, Handle] = {}
        # Weights that stay in f32, and what is moved from them.
        self._wide_values: set[Handle] = set()
        self._casts: list[Handle] = []

    def _get_spec(self, op: Handle) -> tuple[str, OpSpec | None]:
        editor, name = self._editor, get_operation_name(self._rewriter, op)
        if name == "linalg.generic" and len(editor.get_operands(op)) == 2:
            first = editor.get_first_operation(op)
            if editor.get_name(first) == "linalg.yield":
                is_copy = editor.get_operands(first) == editor.get_arguments(op)[:1]
                return name, _COPY_SPEC if is_copy else None
        return name, OPERATIONS.get(name)

    def _list_data_operands(self, op: Handle, spec: OpSpec) -> dict[int, Handle]:
        """The tensors among the operands that hold data. An optional bias may be none."""
        return {
            index: value
            for index, value in enumerate(self._editor.get_operands(op))
            if (spec.operands is None or index in spec.operands)
            and self._rewriter.type_texts[self._editor.get_type(value)] != "!torch.none"
        }

    def _is_f32(self, op: Handle, operands: dict[int, Handle]) -> bool:
        values = [*operands.values(), *(results := self._editor.get_results(op))]
        return len(results) == 1 and all(get_element(self._rewriter, v) == "f32" for v in values)

    def _list_operations(self) -> list[Handle]:
        scope, operations = self._rewriter.scope, self._editor.list_operations(self._rewriter.root)
        if scope is None:
            return operations
        return [op for op in operations if op in scope or self._editor.get_parent(op) in scope]

    def narrow_weights(self, exclude: str | Iterable[str] | None) -> None:
        """Store in 16 bits each constant that reaches a product through data movement."""
        editor, reaching = self._editor, set[Handle]()
        for op in reversed(self._list_operations()):
            if (spec := self._get_spec(op)[1]) and spec.role in ("product", "movement"):
                operands = self._list_data_operands(op, spec)
                if self._is_f32(op, operands) and (spec.role == "product" or op in reaching):
                    reaching.update(map(editor.get_defining_operation, operands.values()))
        caster = Caster(self._rewriter, self._element)
        truncated = set()
        for group in caster.find_candidates(0, exclude):
            constant = group[0][0]
            if is_rejected_as_resource(TensorType(constant.type.shape, self._element), "arith"):
                truncated.add(constant.weight)  # It is small, and is narrowed at run time.
            elif any(op in reaching for _, producers in group for op in producers):
                caster.narrow_group(group)
        caster.emit_warnings()
        finder = ProducerFinder(self._rewriter)
        for constant in find_constants(self._rewriter):
            is_unchanged = (
                editor.get_attribute(constant.op, constant.attribute_name) == constant.attribute
            )
            if is_unchanged and constant.weight not in truncated:
                producers = finder.find_producers(constant) or ()
                self._wide_values.update(editor.get_results(op)[0] for op in producers)

    def _get_narrow_value(self, value: Handle, dialect: str, user: Handle) -> Handle:
        rewriter, editor = self._rewriter, self._editor
        narrow = self._narrow_values.get(value, self._truncated_values.get(value))
        if narrow is None:
            # A cast after the definition serves every user. An argument has none.
            definition = editor.get_defining_operation(value)
            type_ = replace_element(rewriter, value, self._element)
            anchor, is_after = (user, False) if definition is None else (definition, True)
            narrow = insert_cast(
                rewriter,
                dialect,
                value,
                type_,
                self._element,
                anchor,
                is_widening=False,
                is_after=is_after,
            )
            if is_after:
                self._truncated_values[value] = narrow
        return narrow

    def _narrow_result(self, op: Handle, dialect: str) -> None:
        rewriter, editor = self._rewriter, self._editor
        [result] = editor.get_results(op)
        uses, wide_type = editor.get_uses(result), editor.get_type(result)
        rewriter.set_type(result, replace_element(rewriter, result, self._element))
        widened = insert_cast(rewriter, dialect, result, wide_type, "f32", op)
        rewriter.redirect_uses(uses, result, widened)
        self._narrow_values[widened] = result
        self._casts.append(editor.get_defining_operation(widened))

    def _narrow_region(self, op: Handle, indices: Iterable[int], *, widens: bool) -> None:
        """Retype the arguments of a linalg operation's body."""
        rewriter, editor = self._rewriter, self._editor
        arguments, first = editor.get_arguments(op), editor.get_first_operation(op)
        for argument in map(arguments.__getitem__, indices):
            uses, wide_type = editor.get_uses(argument), editor.get_type(argument)
            rewriter.set_type(argument, rewriter.parsed_types[self._element])
            if widens:
                widened = insert_cast(
                    rewriter, "arith", argument, wide_type, "f32", first, is_after=False
                )
                rewriter.redirect_uses(uses, argument, widened)

    def _narrow_destination(self, op: Handle) -> bool:
        """Give a linalg movement a narrow `outs`; False if that is not a `tensor.empty`."""
        rewriter, editor = self._rewriter, self._editor
        old = editor.get_operands(op)[1]
        empty = editor.get_defining_operation(old)
        if empty is None or editor.get_name(empty) != "tensor.empty":
            return False
        type_ = replace_element(rewriter, old, self._element)
        new = rewriter.create_operation(
            "tensor.empty", [type_], editor.get_operands(empty), {}, empty
        )
        rewriter.redirect_uses([(op, 1)], old, editor.get_results(new)[0])
        self._narrow_region(op, (0, 1), widens=False)
        self._casts.append(empty)
        return True

    def _narrow_operation(self, op: Handle, name: str, spec: OpSpec) -> bool:
        operands, dialect = self._list_data_operands(op, spec), get_dialect(name)
        is_movement, is_linalg = spec.role == "movement", name.startswith("linalg.")
        if not self._is_f32(op, operands):
            return False
        if not self._wide_values.isdisjoint(operands.values()):
            self._wide_values.update(self._editor.get_results(op) if is_movement else ())
            return False
        if is_movement and not all(value in self._narrow_values for value in operands.values()):
            return False
        if is_movement and is_linalg and not self._narrow_destination(op):
            return False
        for index, value in operands.items():
            narrow = self._get_narrow_value(value, dialect, op)
            self._rewriter.redirect_uses([(op, index)], value, narrow)
        if is_movement or dialect in _SAME_TYPE_DIALECTS:
            self._narrow_result(op, dialect)
        elif is_linalg:
            self._narrow_region(op, operands, widens=True)
        return True

    def _record_widening(self, op: Handle) -> None:
        editor = self._editor
        source, [result] = editor.get_operands(op)[0], editor.get_results(op)
        if get_element(self._rewriter, result) == "f32":
            if get_element(self._rewriter, source) == self._element:
                self._narrow_values[result] = source
                self._casts.append(op)

    def _erase_unused(self) -> None:
        """Erase the widenings that lost all users, and the torch scalars that only those used."""
        editor, erased = self._editor, set()
        for op in dict.fromkeys(self._casts):
            if not editor.get_uses(editor.get_results(op)[0]):
                erased.add(op)
                self._rewriter.erase_operation(op)
        for value in {value for op in erased for value in editor.get_operands(op)[1:]}:
            op = editor.get_defining_operation(value)
            if op is not None and editor.get_name(op).startswith("torch.constant."):
                if all(user in erased for user, _ in editor.get_uses(value)):
                    self._rewriter.erase_operation(op)

    def narrow_operations(self) -> int:
        count = 0
        for op in self._list_operations():
            name, spec = self._get_spec(op)
            if spec and spec.role == "cast":
                self._record_widening(op)
            elif spec and spec.role in ("product", "movement"):
                count += self._narrow_operation(op, name, spec)
        self._erase_unused()
        return count


def apply_mixed_precision(
    module: Module, dtype: DType = "bf16", *, exclude: str | Iterable[str] | None = None
) -> int:
    """Give f32 matrix products and convolutions 16-bit operands. They accumulate in f32.

    Their weights are stored narrow, as recorded steps. Operations that only move data follow
    their operands. Every other operation, and every signature, stays in f32.

    Args:
        module: A module or any operation.
        dtype: bf16 or f16.
        exclude: Glob patterns of the weights that stay in f32, with the products that use them.
            The default is the quantization scales.

    Returns:
        The number of operations that were changed.

    Raises:
        ValueError: An option is invalid, or the module does not verify. It is then unchanged.
    """
    element = parse_narrow_dtype(dtype)

    def narrow_module(rewriter: Rewriter) -> int:
        transform = _MixedPrecision(rewriter, element)
        transform.narrow_weights(exclude)
        return transform.narrow_operations()

    return rewrite_module(module, narrow_module)
