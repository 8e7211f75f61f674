"""Small programs on named weights for any host, and a numpy interpreter that evaluates them."""

import importlib
import io
import re

import numpy as np

import mlir_weights as mw
from mlir_weights._hosts import discovery
from support import TYPES, create_context

SHAPE = (4, 4)
MATRIX = "tensor<4x4xf32>"
# What a program may do with a weight: the result's type, its numpy form, and its two IR forms.
USES = {
    "plain": (MATRIX, lambda a: a, None, None),
    "transpose": (
        MATRIX,
        np.transpose,
        "stablehlo.transpose {0}, dims = [1, 0] : ({1}) -> {2}",
        "linalg.transpose ins({0} : {1}) outs(%empty : {2}) permutation = [1, 0]",
    ),
    "reshape": (
        "tensor<16xf32>",
        np.ravel,
        "stablehlo.reshape {0} : ({1}) -> {2}",
        "tensor.collapse_shape {0} [[0, 1]] : {1} into {2}",
    ),
    "slice": (
        "tensor<2x4xf32>",
        lambda a: a[1:3],
        "stablehlo.slice {0} [1:3, 0:4] : ({1}) -> {2}",
        "tensor.extract_slice {0}[1, 0] [2, 4] [1, 1] : {1} to {2}",
    ),
}


def create_matrix(seed):
    """Integers that bf16 holds exactly, so that a cast changes no value."""
    return np.random.default_rng(seed).permutation(16).reshape(SHAPE).astype(np.float32) + seed % 99


def create_program(context, uses, arrays, inline=()):
    """A module whose `main` returns each (name, use) of `uses`, and then the `inline` arrays."""
    has_stablehlo = discovery.has_operation(context, "stablehlo.constant")
    constant = "stablehlo.constant" if has_stablehlo else "arith.constant"
    lines = [] if has_stablehlo else [f"%empty = tensor.empty() : {MATRIX}"]
    results = []
    for index, (_, use) in enumerate(uses):
        type_, _, *forms = USES[use]
        lines.append(f"%w{index} = {constant} {{test.index = {index}}} dense<0.0> : {MATRIX}")
        if form := forms[not has_stablehlo]:
            lines.append(f"%r{index} = " + form.format(f"%w{index}", MATRIX, type_))
        results.append((f"%{'r' if form else 'w'}{index}", type_))
    for index, array in enumerate(inline):
        lines.append(f"%c{index} = {constant} dense<{array.tolist()}> : {MATRIX}")
        results.append((f"%c{index}", MATRIX))
    values, types = (", ".join(column) for column in zip(*results, strict=True))
    body = "\n".join(lines)
    module = get_bindings(context).Module.parse(
        f"func.func @main() -> ({types}) {{\n{body}\nreturn {values} : {types}\n}}", context
    )
    attributes = mw.resources({name: arrays[name] for name, _ in uses}, context=context)
    for op in list_main_operations(module):
        if "test.index" in op.attributes:
            op.attributes["value"] = attributes[uses[op.attributes["test.index"].value][0]]
            del op.attributes["test.index"]
    return module


def create_plain_program(host, **arrays):
    return create_program(create_context(host), [(name, "plain") for name in arrays], arrays)


def get_bindings(context):
    return importlib.import_module(f"{discovery.get_package(context)}.ir")


def list_main_operations(module):
    [main] = [op for op in module.body.operations if op.operation.name == "func.func"]
    return [op.operation for op in main.regions[0].blocks[0].operations]


def evaluate_program(module, *arguments):
    """The results of `main`, each as a nested list."""
    operations = list_main_operations(module)
    block = operations[0].parent.regions[0].blocks[0]
    values = dict(zip(block.arguments, map(np.asarray, arguments), strict=True))
    for op in operations[:-1]:
        kind, type_ = op.name.partition(".")[2], op.results[0].type
        if kind == "constant":
            value = mw.view(op.attributes["value"]).numpy()
        elif kind == "empty":
            continue
        elif kind in ("convert", "extf"):
            value = values[op.operands[0]].astype(TYPES[str(type_.element_type)])
        else:
            value = USES[re.sub("collapse_shape", "reshape", kind).removeprefix("extract_")][1](
                values[op.operands[0]]
            )
        assert (value.dtype, list(value.shape)) == (TYPES[str(type_.element_type)], type_.shape)
        values[op.results[0]] = value
    return [values[operand].tolist() for operand in operations[-1].operands]


def compute_expected(uses, arrays, inline=()):
    return [USES[use][1](arrays[name]).tolist() for name, use in uses] + [
        array.tolist() for array in inline
    ]


def run_stock_passes(module, passes):
    manager = importlib.import_module(f"{discovery.get_package(module.context)}.passmanager")
    manager.PassManager.parse(f"builtin.module({passes})", module.context).run(module.operation)


def write_stock_bytecode(module):
    module.operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()
