"""How `attach` and `load` match a checkpoint's names and types to a module's."""

from collections import namedtuple

import numpy as np
import pytest

import mlir_weights as mw
from support import assert_same, bf16, create_module

ONE, TWO = bf16([1]), bf16([2])


def create_named_module(ir, *names):
    return create_module(ir, {name: bf16([0]) for name in names})


def read_values(module):
    return [tensor.numpy().item() for tensor in mw.weights(module).values()]


@pytest.mark.parametrize("rename", [{"a": "x", "b": "y"}, {"a": "x", "b": "y"}.get])
def test_rename_by_mapping_or_function(ir, tmp_path, rename):
    mw.save(module := create_named_module(ir, "a", "b"), tmp_path / "m.mlirbc")
    tensors = {"x": ONE, "y": TWO, "a": TWO}
    assert mw.attach(module, tensors, rename=rename) == ["a", "b"]
    loaded = mw.load(tmp_path / "m.mlirbc", weights=tensors, rename=rename)
    assert read_values(module) == read_values(loaded) == [1, 2]


@pytest.mark.parametrize(("module_prefix", "given"), [("lm.model.", ""), ("", "transformer.")])
def test_one_prefix_is_added_or_removed(ir, module_prefix, given):
    module = create_named_module(ir, f"{module_prefix}h.0.w", f"{module_prefix}h.1.w")
    mw.attach(module, {f"{given}h.0.w": ONE, f"{given}h.1.w": TWO, "extra": ONE})
    assert mw.attach(module, {f"{given}h.0.w": TWO}, strict=False) == [f"{module_prefix}h.0.w"]
    assert read_values(module) == [2, 2]


def test_ambiguous_prefix_is_rejected(ir):
    with pytest.raises(ValueError, match=r"2 different prefixes \('student.', 'teacher.'\)"):
        mw.attach(create_named_module(ir, "w"), {"student.w": ONE, "teacher.w": TWO})


def test_partial_attach_without_match_reports_names(ir):
    with pytest.raises(ValueError, match="first given is 'x', and the module's first is 'w'"):
        mw.attach(create_named_module(ir, "w"), {"x": ONE}, strict=False)


def test_nested_containers_give_dotted_names(ir):
    tree = {"layers": [{"kernel": ONE}, namedtuple("Layer", "kernel")(TWO)]}
    assert list(mw.resources(tree)) == (names := ["layers.0.kernel", "layers.1.kernel"])
    assert mw.attach(module := create_named_module(ir, *names), tree) == names
    assert read_values(module) == [1, 2]
    with pytest.raises(ValueError, match=r"two arrays have the dotted name 'a\.b'"):
        mw.resources({"a": {"b": ONE}, "a.b": TWO})


def test_convert_applies_to_floats_and_checks_overflow(ir):
    module = create_module(ir, {"w": np.float16([0]), "i": np.int32([0])})
    tensors = {"w": np.float64([1.5]), "i": np.int32([3])}
    mw.attach(module, tensors, convert=True)
    for change, message in [({"w": np.float32([1e6])}, "'w'"), ({"i": np.float32([1])}, "'i' is")]:
        with pytest.raises(ValueError, match=message):
            mw.attach(module, tensors | change, convert=True)
    assert_same(mw.weights(module)["w"], np.float16([1.5]))


@pytest.mark.parametrize("given", [{}, np.ones(3)])
def test_error_about_many_weights_is_short(ir, given):
    names = [f"model.layers.{i}.{'long_name.' * 20}weight" for i in range(300)]
    with pytest.raises(ValueError, match=r"and 29\d more") as caught:
        mw.attach(
            create_named_module(ir, *names), dict.fromkeys(names, given) if len(given) else {}
        )
    assert len(str(caught.value)) < 500
