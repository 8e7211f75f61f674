"""Random chains give the same bits through IREE before and after `fold`."""

import math
import random

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import transforms
from run_iree import run_module
from support import TYPES, assert_same


def format_type(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def emit_transpose(rng, dialect, x, shape, element):
    permutation = rng.sample(range(len(shape)), len(shape))
    sizes = [shape[i] for i in permutation]
    source, target = (format_type(shape, element), format_type(sizes, element))
    text = {
        "linalg": f"tensor.empty() : {target}\n"
        f"{x}t = linalg.transpose ins({x} : {source}) "
        f"outs({x}n : {target}) permutation = {permutation}",
        "stablehlo": f"stablehlo.transpose {x}, dims = {permutation} : ({source}) -> {target}",
    }[dialect]
    return text, sizes, element


def emit_reshape(rng, dialect, x, shape, element):
    remaining, sizes = math.prod(shape), []
    for _ in range(rng.randint(0, 3)):
        sizes.append(rng.choice([n for n in range(1, remaining + 1) if remaining % n == 0]))
        remaining //= sizes[-1]
    sizes.append(remaining)
    source, target = (format_type(shape, element), format_type(sizes, element))
    flat = format_type([math.prod(shape)], element)
    if dialect == "stablehlo":
        return f"stablehlo.reshape {x} : ({source}) -> {target}", sizes, element
    if len(shape) > 1:
        text = f"tensor.collapse_shape {x} [{list(range(len(shape)))}] : {source} into {flat}"
        return text, [math.prod(shape)], element
    axes = list(range(len(sizes)))
    return (
        f"tensor.expand_shape {x} [{axes}] output_shape {sizes} : {source} into {target}",
        sizes,
        element,
    )


def emit_slice(rng, dialect, x, shape, element):
    ranges = [range(rng.randint(0, n // 3), n, rng.choice([1, 1, 2])) for n in shape]
    sizes = [len(each) for each in ranges]
    source, target = (format_type(shape, element), format_type(sizes, element))
    if dialect == "stablehlo":
        parts = ", ".join(f"{r.start}:{r.stop}:{r.step}" for r in ranges)
        return f"stablehlo.slice {x} [{parts}] : ({source}) -> {target}", sizes, element
    starts, steps = [r.start for r in ranges], [r.step for r in ranges]
    return (
        f"tensor.extract_slice {x}{starts} {sizes} {steps} : {source} to {target}",
        sizes,
        element,
    )


def emit_narrowing(rng, dialect, x, shape, element):
    if element != "f32":
        return emit_transpose(rng, dialect, x, shape, element)
    narrow = rng.choice(["bf16", "f16"])
    source, target = format_type(shape, element), format_type(shape, narrow)
    if dialect == "stablehlo":
        return f"stablehlo.convert {x} : ({source}) -> {target}", shape, narrow
    return f"arith.truncf {x} : {source} to {target}", shape, narrow


@pytest.mark.parametrize("dialect", ["linalg", "stablehlo"])
@pytest.mark.parametrize("host", ["iree.compiler"])
def test_random_chains(ir, dialect):
    rng, lines, results, arrays = random.Random(1), [], {}, {}
    for chain in range(40):
        shape, element = [rng.randint(2, 6) for _ in range(rng.randint(2, 4))], "f32"
        arrays[f"w{chain}"] = np.random.default_rng(chain).normal(size=shape).astype(np.float32)
        value, constant_dialect = f"%w{chain}", "arith" if dialect == "linalg" else dialect
        lines.append(
            f"{value} = {constant_dialect}.constant dense_resource<w{chain}> : "
            + format_type(shape, "f32")
        )
        for _ in range(rng.randint(1, 6)):
            step = rng.choice([emit_transpose, emit_reshape, emit_slice, emit_narrowing])
            text, shape, element = step(rng, dialect, value, shape, element)
            lines.append(f"{value}n = {text}")
            value += "t" if "\n" in text else "n"
        results[value] = (format_type(shape, element), TYPES[element])
    types = ", ".join(text for text, _ in results.values())
    body = "\n".join([*lines, f"return {', '.join(results)} : {types}"])
    module = ir.Module.parse(f"func.func @main() -> ({types}) {{\n{body}\n}}")
    mw.attach(module, arrays)

    before = run_module(module)
    assert transforms.fold(module) == len(arrays)
    assert len(module.body.operations[0].regions[0].blocks[0].operations) == len(arrays) + 1
    for after, expected in zip(run_module(module), before, strict=True):
        assert_same(after, expected)
