"""Evaluates a pickle to inert data: nothing that it names is imported, called or hashed.

`pickle.Unpickler` is not enough, even with `find_class` restricted: hashing a deeply nested key
overflows the C stack, and a memo index sets the size of an allocation.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

MAX_OPCODES = 10_000_000


@dataclass(slots=True, frozen=True)
class Global:
    """A class or function, as `module.name`."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """The result of calling `constructor`. Lists, sets and dicts have none."""

    constructor: Any = None
    arguments: tuple[Any, ...] = ()
    state: Any = None
    # What was appended, and the (key, value) pairs that were set.
    elements: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)

    @property
    def constructor_name(self) -> str:
        return self.constructor.name if isinstance(self.constructor, Global) else ""

    def __repr__(self) -> str:
        return f"<{self.constructor_name or 'container'}>"


class _Operation(NamedTuple):
    """Pops `operand_count` operands, or all since the last mark if None, and pushes the result."""

    operand_count: int | None
    evaluate: Callable[..., Any]


def _check_type[T](value: object, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise ValueError(f"expected {expected.__name__} in the pickle, got {type(value).__name__}")
    return value


def _create_pairs(items: Any) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _create_instance(constructor: Any, arguments: Any, keywords: Any = None) -> Instance:
    pairs = [] if keywords is None else list(_check_type(keywords, Instance).pairs)
    return Instance(constructor, _check_type(arguments, tuple), pairs=pairs)


def _create_global(module: Any, name: Any) -> Global:
    return Global(f"{_check_type(module, str)[:200]}.{_check_type(name, str)[:200]}")


_OPERATIONS = {
    "NONE": _Operation(0, lambda: None),
    "NEWTRUE": _Operation(0, lambda: True),
    "NEWFALSE": _Operation(0, lambda: False),
    **dict.fromkeys(("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET"), _Operation(0, Instance)),
    **{
        name: _Operation(count, lambda *items: items)
        for count, name in enumerate(("EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"))
    },
    "TUPLE": _Operation(None, lambda *items: items),
    **dict.fromkeys(("LIST", "FROZENSET"), _Operation(None, lambda *x: Instance(elements=[*x]))),
    "DICT": _Operation(None, lambda *items: Instance(pairs=_create_pairs(items))),
    **dict.fromkeys(("REDUCE", "NEWOBJ"), _Operation(2, _create_instance)),
    "NEWOBJ_EX": _Operation(3, _create_instance),
    "OBJ": _Operation(None, lambda constructor, *arguments: Instance(constructor, arguments)),
    "STACK_GLOBAL": _Operation(2, _create_global),
}
# The operand count of each opcode that updates the instance below its operands.
_UPDATES = {
    "APPEND": 1,
    "APPENDS": None,
    "ADDITEMS": None,
    "SETITEM": 2,
    "SETITEMS": None,
    "BUILD": 1,
}
# The opcodes that push their argument.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


def load_pickle(stream: BinaryIO, load_persistent: Callable[[Any], Any] = lambda _: None) -> Any:
    """Read one pickle from `stream`. `load_persistent` resolves a persistent id.

    Raises:
        ValueError: The pickle is truncated or invalid.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_operands(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        if start < 0:
            raise IndexError
        operands = stack[start:]
        del stack[start:]
        return operands

    argument: Any
    for index, (opcode, argument, offset) in enumerate(pickletools.genops(stream)):
        name = opcode.name
        if index >= MAX_OPCODES:
            raise ValueError(f"its pickle has over {MAX_OPCODES} opcodes, the limit")
        try:
            if name in _LITERALS:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name == "MARK":
                marks.append(len(stack))
            elif operation := _OPERATIONS.get(name):
                stack.append(operation.evaluate(*pop_operands(operation.operand_count)))
            elif name in _UPDATES:
                operands = pop_operands(_UPDATES[name])
                target = _check_type(stack[-1], Instance)
                if name == "BUILD":
                    [target.state] = operands
                elif name.startswith("SETITEM"):
                    target.pairs += _create_pairs(operands)
                else:
                    target.elements += operands
            elif name == "BINPERSID":
                stack.append(load_persistent(stack.pop()))
            elif name == "GLOBAL":
                stack.append(_create_global(*argument.split(" ", 1)))
            elif name == "INST":
                constructor = _create_global(*argument.split(" ", 1))
                stack.append(Instance(constructor, tuple(pop_operands(None))))
            elif name in ("POP", "POP_MARK"):
                pop_operands(1 if name == "POP" else None)
            elif name == "DUP":
                stack.append(stack[-1])
            elif name == "STOP":
                return stack.pop()
            elif name not in ("PROTO", "FRAME"):
                raise ValueError(f"the pickle opcode {name} at byte {offset} is not supported")
        except (LookupError, TypeError):
            raise ValueError(
                f"invalid operands for {name} at byte {offset} of the pickle"
            ) from None
    raise ValueError("the pickle has no STOP opcode")
