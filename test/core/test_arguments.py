"""`externalize_weights(to="arguments")`, which works on any host."""

import pytest

import mlir_weights as mw
from mlir_weights import transforms
from programs import (
    MATRIX,
    compute_expected,
    create_matrix,
    create_plain_program,
    create_program,
    evaluate_program,
)
from support import create_context, get_address

A, B, C = map(create_matrix, (1, 2, 3))
CALLS = f"""
ml_program.global private @g(dense_resource<g> : {MATRIX}) : {MATRIX}
func.func private @inner(%x: {MATRIX} {{test.kept}}) -> {MATRIX} {{
  %w = arith.constant dense_resource<w> : {MATRIX}
  %0 = arith.addf %x, %w : {MATRIX}
  return %0 : {MATRIX}
}}
func.func @main(%x: {MATRIX}) -> {MATRIX} {{
  %g = ml_program.global_load_const @g : {MATRIX}
  %0 = func.call @inner(%x) : ({MATRIX}) -> {MATRIX}
  %1 = func.call @inner(%0) : ({MATRIX}) -> {MATRIX}
  %2 = arith.addf %1, %g : {MATRIX}
  return %2 : {MATRIX}
}}"""


def format_operations(module, directory):
    """The sorted lines of the saved text, as a global may come back at another position."""
    mw.save(module, directory / "m.mlir")
    return sorted((directory / "m.mlir").read_text().replace(",\n", "\n").splitlines())


def test_round_trip_through_calls_and_globals(c_api_ir, tmp_path):
    module = c_api_ir.Module.parse(CALLS)
    mw.attach(module, {"g": A, "w": B})
    before = format_operations(module, tmp_path)
    externalized = mw.externalize_weights(module, to="arguments")
    assert module.operation.verify()
    assert [len(op.arguments) for op in module.body.operations] == [2, 3]
    assert (list(externalized), list(mw.weights(module))) == (["g", "w"], [])
    assert {info.storage for info in mw.get_weight_info(module).values()} == {"argument"}
    mw.internalize_weights(module, externalized)
    assert format_operations(module, tmp_path) == before


def test_prepare_parameters_replays_steps_or_returns_views(host):
    uses = [("a", "transpose"), ("b", "plain"), ("__const.c", "plain")]
    module = create_program(create_context(host), uses, {"a": A, "b": B, "__const.c": C})
    transforms.fold(module)
    assert list(mw.externalize_weights(module, to="arguments")) == ["a.folded", "b"]
    parameters = mw.prepare_parameters(module, {"model.a": B, "model.b": A})
    assert parameters["b"].data_ptr == get_address(A)
    expected = compute_expected(uses, {"a": B, "b": A, "__const.c": C})
    assert evaluate_program(module, *parameters.values()) == expected


def test_invalid_input_changes_nothing(host):
    module = create_plain_program(host, w=A)
    with pytest.raises(ValueError, match="Call externalize_weights"):
        mw.prepare_parameters(module, {"w": A})
    with pytest.raises(ValueError, match="got 'file'"):
        mw.externalize_weights(module, to="file")
    if host != "iree.compiler":
        with pytest.raises(ValueError, match="needs IREE's dialects"):
            mw.externalize_weights(module)
    mw.externalize_weights(module, to="arguments")
    before = str(module)
    for call in (mw.prepare_parameters, mw.internalize_weights):
        with pytest.raises(ValueError, match="but was given tensor<4x4xf16>"):
            call(module, {"w": A.astype("f2")})
    with pytest.raises(ValueError, match="'w' is externalized"):
        mw.attach(module, {"w": A})
    assert str(module) == before
