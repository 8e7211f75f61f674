"""Evaluates chains of layout operations and casts on resource constants."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .._arrays.replay import ReplayedTensor, Step, is_in_bounds
from .._hosts.editor import Handle, Use
from .._ir.constant_ops import CONSTANT_OPS
from .._ir.constants import Constant, find_constants, get_result_type
from .._ir.records import Stage
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType, get_bit_width, is_float
from .._types import Module
from ._fold_steps import FOLD_STEPS, PURE_OPERANDS, ParameterReader

FOLDED_SUFFIX = ".folded"
# Dialects differ on what overflows a narrower type.
_CAST_TARGETS = {"bf16", "f16", "f32", "f64"}
_EXCEEDS_F16 = {"f8E8M0FNU", "f8E5M3FNU"}


class _Chain(NamedTuple):
    """A constant, followed through its only user, and that one's, for as long as possible."""

    operations: list[Handle]
    steps: tuple[Step, ...]
    # The last value, and the type in which it is stored.
    value: Handle
    type: TensorType
    # A widening is exact, so it moves to the end, where it keeps the weight small.
    widening_name: str | None


class _Folder:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._editor = rewriter, rewriter.editor
        self._reader = ParameterReader(rewriter)
        self._dead: dict[Handle, None] = {}
        # Uses other than the first operand, such as `outs`, by operations that will be folded.
        self._released_uses: set[Use] = set()

    def _get_live_uses(self, value: Handle) -> list[Use]:
        uses = self._editor.get_uses(value)
        return (
            [use for use in uses if use not in self._released_uses] if self._released_uses else uses
        )

    def _follow_chain(self, constant: Constant) -> _Chain | None:
        editor, plain_types = self._editor, self._rewriter.plain_types
        [value] = editor.get_results(constant.op)
        if editor.get_type(value) != constant.type_handle or 0 in constant.type.shape:
            return None
        operations, steps, widening_name = [], [], None
        shape, element = constant.type
        while len(uses := self._get_live_uses(value)) == 1:
            op, operand = uses[0]
            name = editor.get_name(op)
            if (
                operand != 0
                or name not in FOLD_STEPS
                or len(results := editor.get_results(op)) != 1
            ):
                break
            if (type_ := plain_types[editor.get_type(results[0])]) is None or 0 in type_.shape:
                break
            kind, read_argument = FOLD_STEPS[name]
            if (argument := read_argument(self._reader, op, type_.shape)) is None:
                break
            if kind == "slice" and not is_in_bounds(argument, shape):
                break
            if kind != "cast":
                steps.append(Step(kind, argument))
                if kind == "slice" and len(type_.shape) != len(shape):
                    steps.append(Step("reshape", type_.shape))
            elif not is_float(element) or type_.spelling not in _CAST_TARGETS:
                break
            elif get_bit_width(type_.spelling) <= get_bit_width(element):
                steps += [Step("cast", type_.spelling)] * (type_.spelling != element)
                widening_name, element = None, type_.spelling
            elif type_.spelling == "f16" and element in _EXCEEDS_F16:
                break
            else:
                widening_name = widening_name or name
            operations.append(op)
            value, shape = results[0], type_.shape
        if len(operations) <= (widening_name is not None):
            return None
        return _Chain(operations, tuple(steps), value, TensorType(shape, element), widening_name)

    def _plan_chains(self, constants: list[Constant]) -> dict[Handle, _Chain | None]:
        """Mark the dead operations. Erasing one can make another chain foldable."""
        rewriter, editor, dead = self._rewriter, self._editor, self._dead
        while True:
            chains: dict[Handle, _Chain | None] = {}
            use_counts = Counter(rewriter.use_counts)
            live = []
            for constant in constants:
                if self._get_live_uses(editor.get_results(constant.op)[0]):
                    live.append(constant)
                else:
                    chains[constant.op] = None
                    use_counts[constant.weight or 0] -= 1
            for constant in live:
                if use_counts[constant.weight or 0] == 1 and (
                    chain := self._follow_chain(constant)
                ):
                    chains[constant.op] = chain
            released = {
                (op, index)
                for chain in chains.values()
                for op in (chain.operations if chain else ())
                for index, operand in enumerate(editor.get_operands(op)[1:], 1)
                if self._is_foldable_value(operand)
            }
            if released <= self._released_uses:
                break
            self._released_uses |= released
        for op, chain in chains.items():
            dead |= dict.fromkeys([*reversed(chain.operations), op] if chain else [op])
        return chains

    def _is_foldable_value(self, value: Handle) -> bool:
        op = self._editor.get_defining_operation(value)
        return op is not None and self._editor.get_name(op) not in PURE_OPERANDS

    def _replace_chain(self, constant: Constant, weight: int, chain: _Chain) -> None:
        rewriter, editor, last = self._rewriter, self._editor, chain.operations[-1]
        name = rewriter.names[weight]
        source = rewriter.find_source(weight, constant.type_handle)
        if source is not None:
            source = ReplayedTensor(source, source.shape, chain.steps, name)
        if chain.steps:
            # The name changes where the old name and the new type would not say which data it is.
            kinds = {step.kind for step in chain.steps}
            earlier = [constant.type, *(s.input_type for s in rewriter.get_record(name).stages)]
            is_ambiguous = not kinds <= {"reshape", "cast"} or (
                "cast" in kinds and any(each.spelling == chain.type.spelling for each in earlier)
            )
            stage = Stage(constant.type, chain.steps, FOLDED_SUFFIX if is_ambiguous else "")
            name = rewriter.derive_weight(name, stage)
        type_ = get_result_type(rewriter, constant.spec, chain.type)
        [attribute] = rewriter.create_resource(source, name, [type_])
        op = rewriter.create_operation(
            editor.get_name(constant.op), [type_], [], {constant.attribute_name: attribute}, last
        )
        if chain.widening_name:
            wide_type, operands = editor.get_type(chain.value), editor.get_results(op)
            op = rewriter.create_operation(chain.widening_name, [wide_type], operands, {}, op)
        rewriter.replace_value(chain.value, editor.get_results(op)[0])

    def _erase_dead(self) -> None:
        """Erase each dead operation after its users, and then the operands that only those used."""
        editor, dead, scheduled = self._editor, self._dead, set[Handle]()
        operands: list[Handle] = []

        for op in dead:
            self._schedule_erasure(op, scheduled)
            operands += editor.get_operands(op)[1:]
        for value in operands:
            if (op := editor.get_defining_operation(value)) is None or op in scheduled:
                continue
            name = editor.get_name(op)
            is_pure = name in PURE_OPERANDS or (name in CONSTANT_OPS and name != "torch.operator")
            if is_pure and all(user in dead for user, _ in editor.get_uses(value)):
                self._schedule_erasure(op, scheduled)

    def _schedule_erasure(self, op: Handle, scheduled: set[Handle]) -> None:
        if op not in scheduled:
            scheduled.add(op)
            for user, _ in self._editor.get_uses(self._editor.get_results(op)[0]):
                self._schedule_erasure(user, scheduled)
            self._rewriter.erase_operation(op)

    def fold_constants(self) -> int:
        rewriter = self._rewriter
        constants = [
            constant
            for constant in find_constants(rewriter)
            if not constant.spec.load_names
            and rewriter.resources.get_size(constant.weight or 0) in (None, constant.type.nbytes)
        ]
        chains = self._plan_chains(constants)
        for constant in constants:
            if (chain := chains.get(constant.op)) and self._get_live_uses(chain.value):
                self._replace_chain(constant, constant.weight or 0, chain)
        self._erase_dead()
        return len(chains)


def fold(module: Module) -> int:
    """Evaluate transposes, reshapes, static slices and float casts of resource constants.

    The weights never grow: a widening cast stays, and so does a weight that has other users.
    Resource constants that nothing uses are erased.

    Args:
        module: A module or any operation.

    Returns:
        The number of constants that were changed or erased.

    Raises:
        ValueError: The module does not verify. It is then unchanged.
    """
    return rewrite_module(module, lambda rewriter: _Folder(rewriter).fold_constants())
