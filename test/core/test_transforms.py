"""Invariants of every transform. The IR of each dialect is checked in test/lit."""

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import transforms
from support import append_blobs, assert_same, bf16, get_address, get_printed_blobs

TRANSFORMS = {
    "inline": transforms.inline,
    "outline": lambda module: transforms.outline(module, min_bytes=0),
    "deduplicate": transforms.deduplicate,
    "cast": lambda module: transforms.cast(module, "bf16", min_bytes=0),
    "fold": transforms.fold,
}
MIXED = """
func.func @main() -> (tensor<2xf32>, tensor<2xf32>, tensor<2xf16>, tensor<2xf32>) {
  %a = arith.constant dense_resource<a> : tensor<2xf32>
  %b = arith.constant dense_resource<b> : tensor<2xf32>
  %c = arith.constant dense_resource<c> : tensor<2xf32>
  %d = arith.constant dense<[7.0, 8.0]> : tensor<2xf32>
  %gone = arith.constant dense_resource<gone> : tensor<2xf32>
  %complex = arith.constant dense<(1.0, 2.0)> : tensor<2xcomplex<f32>>
  %narrow = arith.truncf %c : tensor<2xf32> to tensor<2xf16>
  "test.unknown"() {value = dense_resource<other> : tensor<2xf32>} : () -> ()
  return %a, %b, %narrow, %d : tensor<2xf32>, tensor<2xf32>, tensor<2xf16>, tensor<2xf32>
}"""
COUNTS = {"inline": 3, "outline": 1, "deduplicate": 2, "cast": 5, "fold": 2}


@pytest.fixture
def module(ir):
    pair = np.float32([1, 2])
    return ir.Module.parse(append_blobs(MIXED, a=pair, b=pair, c=pair * 3, other=pair))


def create_constant_module(ir, arrays):
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        for value in mw.resources(arrays).values():
            ir.Operation.create("arith.constant", [value.type], attributes={"value": value})
    return module


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_is_idempotent(module, name):
    assert TRANSFORMS[name](module) == COUNTS[name]
    assert module.operation.verify()
    first_result = str(module)
    assert ("gone" in mw.weights(module)) == (name != "fold")
    [unknown] = [
        op
        for op in module.body.operations[0].regions[0].blocks[0]
        if op.operation.name == "test.unknown"
    ]
    assert_same(mw.view(unknown.attributes["value"]), np.float32([1, 2]))
    assert (TRANSFORMS[name](module), str(module)) == (0, first_result)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_failed_transform_leaves_module_unchanged(ir, module, name):
    with ir.InsertionPoint(module.body):
        ir.Operation.create("func.return")  # This does not verify.
    before = module.operation.get_asm(print_generic_op_form=True)
    with pytest.raises(ValueError, match="is unchanged"):
        TRANSFORMS[name](module)
    assert module.operation.get_asm(print_generic_op_form=True) == before


def test_size_limits(ir):
    module = create_constant_module(
        ir, {"small": np.float32([1, 2]), "large": np.arange(256, dtype="f4")}
    )
    assert transforms.inline(module, max_bytes=1023) == 1
    assert list(mw.weights(module)) == ["large"]
    assert (transforms.inline(module), transforms.outline(module)) == (1, 1)
    assert transforms.cast(module, "f16") == 1
    with pytest.raises(ValueError, match="max_bytes= must be a number of bytes, got -1"):
        transforms.inline(module, max_bytes=-1)
    with pytest.raises(ValueError, match="not as i8"):
        transforms.cast(module, "i8")


def test_outline_copies_nothing(c_api_ir):
    module = create_constant_module(c_api_ir, {"w": bf16(range(512))})
    transforms.inline(module)
    dense = mw.view(module.body.operations[0].attributes["value"])
    transforms.outline(module)
    [tensor] = mw.weights(module).values()
    assert tensor.data_ptr == dense.data_ptr


@pytest.mark.parametrize("position", [0, 63, 64, 5000, 599_999])
def test_deduplicate_detects_single_byte_difference(ir, position):
    arrays = {name: np.zeros(600_000, np.int8) for name in "abcd"}
    arrays["b"][position] = arrays["d"][position] = 1
    module = create_constant_module(ir, arrays | {"shape": arrays["a"].reshape(2, -1)})
    assert transforms.deduplicate(module) == 2
    assert list(mw.weights(module)) == ["a", "b", "shape"]


def test_deduplicate_compares_bytes_and_not_values(ir):
    arrays = {"a": np.float32([0.0]), "b": np.float32([-0.0])}
    arrays |= {"c": np.float32([np.nan]), "d": np.float32([np.nan])}
    assert transforms.deduplicate(create_constant_module(ir, arrays)) == 1


@pytest.mark.parametrize("name", ["m.mlir", "m.mlirbc"])
def test_merged_weights_cannot_be_given_different_values(ir, tmp_path, name):
    module = create_constant_module(
        ir, {"a": bf16([1, 1]), "b": bf16([1, 1]), "__const.c": bf16([1, 1])}
    )
    assert transforms.deduplicate(module) == 1
    mw.save(module, tmp_path / name)
    with pytest.raises(ValueError, match="'a' and 'b' are one weight in the module, but differ"):
        mw.load(tmp_path / name, weights={"a": bf16([1, 2]), "b": bf16([3, 4])})
    loaded = mw.load(tmp_path / name, weights={"a": bf16([1, 2]), "b": bf16([1, 2])})
    assert [t.numpy().tolist() for t in mw.weights(loaded).values()] == [[1, 2], [1, 1]]


def test_fold_erases_unused_chain(ir):
    text = """
      %w = arith.constant dense_resource<w> : tensor<2xf32>
      %0 = arith.truncf %w : tensor<2xf32> to tensor<2xf16>"""
    module = ir.Module.parse(append_blobs(text, w=np.ones(2, np.float32)))
    assert (transforms.fold(module), len(module.body.operations)) == (1, 0)


def test_fold_continues_after_other_use_is_erased(c_api_ir):
    type_ = "tensor<2x2xf32>"
    text = f"""func.func @main() -> ({type_}, tensor<4xf32>) {{
      %a = arith.constant dense_resource<a> : {type_}
      %b = arith.constant dense_resource<b> : {type_}
      %0 = linalg.transpose ins(%a : {type_}) outs(%b : {type_}) permutation = [1, 0]
      %1 = tensor.collapse_shape %b [[0, 1]] : {type_} into tensor<4xf32>
      return %0, %1 : {type_}, tensor<4xf32>
    }}"""
    module = c_api_ir.Module.parse(append_blobs(text, a=np.ones(4, "f4"), b=np.ones(4, "f4")))
    assert (transforms.fold(module), transforms.fold(module)) == (2, 0)


def test_cast_keeps_blob_with_two_types_shared(ir):
    text = """
      %0 = arith.constant dense_resource<w> : tensor<4xf32>
      %1 = arith.constant dense_resource<w> : tensor<2x2xf32>"""
    module = ir.Module.parse(append_blobs(text, w=np.ones(4, np.float32)))
    assert (transforms.cast(module, "bf16", min_bytes=0), list(mw.weights(module))) == (2, ["w"])


def test_cast_skips_weight_that_would_overflow(ir):
    module = create_constant_module(
        ir, {"big": np.float32([1, 65520]), "masked": np.float32([65519, -np.inf])}
    )
    with pytest.warns(RuntimeWarning, match="'big' stays f32"):
        assert transforms.cast(module, "f16", min_bytes=0) == 1
    assert_same(mw.weights(module)["big"], np.float32([1, 65520]))
    assert_same(mw.weights(module)["masked"], np.float16([65504, -np.inf]))


def test_fold_does_not_undo_cast(module):
    transforms.fold(module)
    transforms.cast(module, "bf16", min_bytes=0)
    before = get_printed_blobs(module)
    assert (transforms.fold(module), get_printed_blobs(module)) == (0, before)


def test_folded_reshape_is_a_view(c_api_ir):
    module = c_api_ir.Module.parse("""
      func.func @main() -> tensor<6xbf16> {
        %w = arith.constant dense_resource<w> : tensor<2x3xbf16>
        %0 = tensor.collapse_shape %w [[0, 1]] : tensor<2x3xbf16> into tensor<6xbf16>
        return %0 : tensor<6xbf16>
      }""")
    source = bf16([[1, 2, 3], [4, 5, 6]])
    mw.attach(module, {"w": source})
    assert transforms.fold(module) == 1
    tensor = mw.weights(module)["w"]
    assert (tensor.shape, tensor.data_ptr) == ((6,), get_address(source))
