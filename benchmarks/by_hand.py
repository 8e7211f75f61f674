"""What a user would write on a host's own bindings. Nothing is checked or recorded."""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from inputs import BF16, list_transposes


def create_resources(ir: Any, arrays: Mapping[str, np.ndarray], element: Any) -> list[Any]:
    create, create_type = ir.DenseResourceElementsAttr.get_from_buffer, ir.RankedTensorType.get
    return [create(a, name, create_type(a.shape, element)) for name, a in arrays.items()]


def import_checkpoint(ir: Any, paths: list[Path], dtype: str, element: Any) -> Any:
    """Map each safetensors file, which is faster than that format's library."""
    views = {}
    for path in paths:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                views[name] = np.ndarray(
                    entry["shape"], dtype, data, start + entry["data_offsets"][0]
                )
    module, public = ir.Module.create(), ir.StringAttr.get("public")
    with ir.InsertionPoint(module.body):
        for name, value in zip(views, create_resources(ir, views, element), strict=True):
            attributes = {"sym_name": ir.StringAttr.get(name), "sym_visibility": public}
            attributes |= {"type": ir.TypeAttr.get(value.type), "value": value}
            ir.Operation.create("ml_program.global", attributes=attributes)
    return module


def attach_arrays(ir: Any, module: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """It relies on the order of the operations, and so looks up no name."""
    create = ir.DenseResourceElementsAttr.get_from_buffer
    for op, (name, array) in zip(module.body.operations, arrays.items(), strict=True):
        op.attributes["value"] = create(array, name, op.attributes["value"].type)


def inline_arrays(ir: Any, module: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for op, array in zip(module.body.operations, arrays.values(), strict=True):
        op.attributes["value"] = ir.DenseElementsAttr.get(array)


def _insert_constant(ir: Any, op: Any, name: str, array: np.ndarray, type_: Any) -> Any:
    value = ir.DenseResourceElementsAttr.get_from_buffer(array, name, type_)
    return ir.Operation.create(op.operation.name, [type_], attributes={"value": value}).result


def cast_arrays(ir: Any, module: Any, arrays: Mapping[str, np.ndarray]) -> None:
    element = ir.BF16Type.get()
    for (op, _), (name, array) in zip(list_transposes(module), arrays.items(), strict=True):
        cast = "arith.extf" if op.operation.name == "arith.constant" else "stablehlo.convert"
        with ir.InsertionPoint(op):
            type_ = ir.RankedTensorType.get(array.shape, element)
            narrow = _insert_constant(ir, op, name, array.astype(BF16).view("u2"), type_)
            wide = ir.Operation.create(cast, [op.result.type], [narrow]).result
        op.result.replace_all_uses_with(wide)
        op.operation.erase()
    module.operation.verify()


def fold_transposes(ir: Any, module: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for (op, transpose), (name, array) in zip(list_transposes(module), arrays.items(), strict=True):
        [result] = transpose.results
        with ir.InsertionPoint(op):
            folded = _insert_constant(ir, op, name, np.ascontiguousarray(array.T), result.type)
        result.replace_all_uses_with(folded)
        transpose.operation.erase()
        op.operation.erase()
    module.operation.verify()
