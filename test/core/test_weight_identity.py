"""A name stays with its weight, and new values are never ignored or misdirected."""

import signal
import sys

import numpy as np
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
    get_bindings,
    list_main_operations,
    run_stock_passes,
    write_stock_bytecode,
)
from support import append_blobs, assert_same, create_attribute_module, create_context

A, B, C = map(create_matrix, (1, 2, 3))
SUFFIXES = pytest.mark.parametrize("suffix", ["mlir", "mlirbc"])


def assert_results(module, *expected):
    assert evaluate_program(module) == [array.tolist() for array in expected]


def strip_with_stock_tools(module, host, path):
    """What `iree-opt --strip-debuginfo` does to a saved module."""
    mw.save(module, path)
    context = create_context(host)
    parsed = get_bindings(context).Module.parse(path.read_bytes(), context)
    run_stock_passes(parsed, "strip-debuginfo")
    path.write_bytes(write_stock_bytecode(parsed))
    return mw.load(path, context=create_context(host))


def test_attach_rejects_new_values_for_inlined_weight(host):
    module = create_plain_program(host, w=A)
    transforms.inline(module)
    assert mw.attach(module, {"w": A.copy()}) == []
    with pytest.raises(ValueError, match="'w' has other values inline"):
        mw.attach(module, {"w": B})


@SUFFIXES
def test_merged_weights_must_agree_after_stock_tools(host, tmp_path, suffix):
    module = create_plain_program(host, a=A, b=A.copy())
    transforms.deduplicate(module)
    module = strip_with_stock_tools(module, host, tmp_path / f"m.{suffix}")
    assert mw.get_weight_info(module)["a"].merged_names == ("b",)
    with pytest.raises(ValueError, match="'a' and 'b' are one weight in the module, but differ"):
        mw.attach(module, {"a": B, "b": C})
    with pytest.raises(ValueError, match="'a' is merged with 'b'"):
        mw.attach(module, {"a": B}, strict=False)
    assert_results(module, A, A)
    mw.attach(module, {"a": B, "b": B.copy()})
    assert_results(module, B, B)


def test_outlined_constant_is_neither_merged_nor_required(host):
    module = create_program(create_context(host), [("w", "plain")], {"w": A}, [A])
    assert (transforms.outline(module, min_bytes=0), transforms.deduplicate(module)) == (1, 0)
    assert mw.get_weight_info(module)["constant0"].origin == "outlined"
    assert mw.attach(module, {"w": B}) == ["w"]
    assert_results(module, B, A)


def format_global(name, value, is_mutable=False):
    qualifier = "mutable" if is_mutable else ""
    return f"ml_program.global public {qualifier} @{name}({value} : {MATRIX}) : {MATRIX}\n"


def read_globals(module):
    return [mw.view(op.attributes["value"]).numpy().tolist() for op in module.body.operations]


def test_equal_outlined_globals_take_their_own_values(c_api_ir):
    module = c_api_ir.Module.parse("".join(format_global(n, f"dense<{A.tolist()}>") for n in "ab"))
    transforms.outline(module, min_bytes=0)
    mw.attach(module, {"a": B, "b": C})
    assert read_globals(module) == [B.tolist(), C.tolist()]


def test_cast_of_weight_shared_with_mutable_global_updates_both(c_api_ir):
    text = format_global("a", "dense_resource<w>") + format_global("b", "dense_resource<w>", True)
    module = c_api_ir.Module.parse(append_blobs(text, w=A))
    assert transforms.cast(module, "bf16", min_bytes=0) == 1
    assert sorted(mw.attach(module, {"w": B})) == ["w", "w.bf16"]
    assert read_globals(module) == [B.tolist(), B.tolist()]


@pytest.mark.parametrize("action", ["fold", "attach"])
def test_resources_created_under_one_name_keep_their_names(host, action):
    module = create_plain_program(host, a=A, b=B)
    first, second, terminator = list_main_operations(module)[-3:]
    for op, array in ((first, A), (second, B)):
        op.attributes["value"] = mw.resource(array, "weight", context=module.context)
    assert list(mw.weights(module)) == ["weight", "weight_1"]
    if action == "fold":
        terminator.operands[0] = second.results[0]
        transforms.fold(module)
    else:
        mw.attach(module, {"weight": C}, strict=False)
        mw.attach(module, {"weight_1": B.copy()}, strict=False)
        mw.attach(module, {"weight": C}, strict=False)
    assert_same(mw.weights(module)["weight_1"], B)
    mw.attach(module, {"weight": C, "weight_1": A})
    assert_results(module, A if action == "fold" else C, A)


def test_stock_bytecode_of_swapped_weight_loads_new_values(host, tmp_path):
    module = create_plain_program(host, w=A, v=A.copy())
    mw.attach(module, {"w": B}, strict=False)
    (path := tmp_path / "m.mlirbc").write_bytes(write_stock_bytecode(module))
    assert_results(mw.load(path, weights={"w": C}, context=create_context(host)), C, A)


# Python drops an interrupt that arrives while it closes a generator, and the call then completes.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["cast", "fold", "deduplicate", "attach", "externalize"])
def test_interrupted_call_is_unchanged_or_complete(host, name):
    call = {
        "cast": lambda module: transforms.cast(module, "bf16", min_bytes=0),
        "attach": lambda module: mw.attach(module, dict.fromkeys("abc", B)),
        "externalize": lambda module: mw.externalize_weights(module, to="arguments"),
    }.get(name) or getattr(transforms, name)

    def create_module():
        uses = [("a", "transpose"), ("b", "slice"), ("c", "plain")]
        return create_program(create_context(host), uses, {n: A.copy() for n in "abc"})

    def run_until(module, limit):
        """Raise SIGINT at the `limit`th function call or return, and give their count."""
        count = 0

        def count_event(*_):
            nonlocal count
            if (count := count + 1) == limit:
                signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(count_event)
            call(module)
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
        return count

    before, module = str(create_module()), create_module()
    call(create_module())  # This fills the caches.
    event_count, states = run_until(module, 0), set()
    # The last events, where the commit is, are all tried.
    for limit in {
        *range(1, event_count, event_count // 30),
        *range(event_count - 100, event_count - 1),
    }:
        run_until(interrupted := create_module(), limit)
        states.add(str(interrupted))
    assert states == {before, str(module)}


@SUFFIXES
def test_transformed_module_takes_the_original_checkpoint(host, tmp_path, suffix):
    uses = [("a", "transpose"), ("b", "transpose"), ("c", "slice"), ("d", "reshape")]
    arrays = {"a": A, "b": A.copy(), "c": B, "d": C}
    module = create_program(create_context(host), uses, arrays)
    assert transforms.fold(module) == 4
    assert transforms.deduplicate(module) == 1
    assert transforms.cast(module, "bf16", min_bytes=0) == 4
    module = strip_with_stock_tools(module, host, tmp_path / f"m.{suffix}")
    info = mw.get_weight_info(module)["a.folded"]
    assert info._replace(steps=[step[:2] for step in info.steps]) == mw.WeightInfo(
        "a.folded",
        (),
        ("b",),
        "a",
        MATRIX,
        [("transpose", (1, 0)), ("cast", "bf16")],
        "checkpoint",
        "resource",
    )
    arrays = {"a": C, "b": C, "c": A, "d": B}
    mw.attach(module, arrays)
    assert evaluate_program(module) == compute_expected(uses, arrays)

    stored = mw.convert(A[:2], "bf16")
    mw.attach(module, {"c.folded": stored}, strict=False)
    assert mw.weights(module)["c.folded"].data_ptr == stored.data_ptr


def test_transforms_work_on_weights_without_data(host, tmp_path):
    uses = [("w", "transpose")]
    module = create_program(create_context(host), uses, {"w": A})
    mw.save(module, tmp_path / "m.mlir", weights=tmp_path / "w.safetensors")
    module = mw.load(tmp_path / "m.mlir", context=create_context(host))
    assert (transforms.fold(module), transforms.cast(module, "f16", min_bytes=0)) == (1, 1)
    with pytest.raises(ValueError, match="cannot cast 'w': .* too large for f16"):
        mw.attach(module, {"w": A * 1e6})
    mw.attach(module, tmp_path / "w.safetensors")
    assert_results(module, A.T)


def test_names_with_folded_are_ordinary(host):
    uses = [("w", "transpose"), ("w.folded", "plain"), ("bn.folded_scale", "plain")]
    module = create_program(create_context(host), uses, {name: A.copy() for name, _ in uses})
    transforms.fold(module)
    mw.attach(module, {"w": A, "w.folded": B, "bn.folded_scale": C})
    assert_results(module, A.T, B, C)


def test_cast_skips_weight_that_would_underflow(host):
    module = create_plain_program(host, scales=A * np.float32(1e-9))
    with pytest.warns(RuntimeWarning, match="'scales' stays f32: all of its values are too small"):
        assert transforms.cast(module, "f16", min_bytes=0) == 0


def test_tied_name_is_a_key_of_weights(ir, tmp_path):
    mw.save_checkpoint({"a": A, "b": A}, tmp_path / "w.irpa")
    module = mw.import_checkpoint(tmp_path / "w.irpa")
    weights = mw.weights(module)
    assert (list(weights), mw.get_weight_info(module)["a"].aliases) == (["a"], ("b",))
    assert_same(weights["b"], A)


@SUFFIXES
def test_elided_resource_of_two_types_keeps_its_key(host, ir, tmp_path, suffix):
    module = ir.Module.parse("""module attributes {
      test.a = dense_resource<__elided__> : tensor<2xf32>,
      test.b = dense_resource<__elided__> : tensor<3xi8>} {}""")
    mw.save(module, path := tmp_path / f"m.{suffix}")
    mw.save(mw.load(path), path)  # This context has already used the key.
    loaded = mw.load(path, context=create_context(host))
    for each in (loaded, mw.transfer(module, create_context(host))):
        assert str(each).count("dense_resource<__elided__>") == 2


def test_transforms_keep_the_source_location(ir):
    text = f"%0 = arith.constant dense_resource<w> : {MATRIX}\n" + (
        f"%1 = arith.constant dense_resource<v> : {MATRIX}"
    )
    module = ir.Module.parse(append_blobs(f'module {{ {text} }} loc("m.py":1:2)', w=A, v=A))
    assert (transforms.deduplicate(module), transforms.cast(module, "bf16", min_bytes=0)) == (1, 2)
    assert str(module.operation.location) == 'loc("m.py":1:2)'


@pytest.mark.parametrize(
    "text",
    [
        "module attributes {test.a = #foo.my_dense_resource<3 x f32>, test.w = W} {}\n"
        '{-# dialect_resources: {builtin: {w: "0x040000000000803F"}} #-}',
        "module attributes {test.w = W} {}\n"
        '{-# dialect_resources: {builtin: {w: // "0x0400000000000040"\n"0x040000000000803F"}} #-}',
        "module attributes {test.w = W} {}\n"
        '{-# dialect_resources: {builtin: {w: "0x040000000000803F"}},\n'
        'external_resources: {builtin: {w: "0x0400000000000040"}} #-}',
    ],
)
def test_text_is_read_as_by_the_stock_parser(host, ir, tmp_path, text):
    text = text.replace("W", "dense_resource<w> : tensor<1xf32>")
    (tmp_path / "m.mlir").write_text(text)
    module = mw.load(tmp_path / "m.mlir", context=create_context(host))
    assert_same(mw.weights(module)["w"], np.float32([1]))
    assert ("my_dense_resource<3 x f32>" in str(module)) == ("foo" in text)


@SUFFIXES
def test_external_resources_survive_saves(ir, tmp_path, suffix):
    entries = 'blob: "0x040000000000803F", flag: true, text: "a\\22b"'
    (tmp_path / "in.mlir").write_text(
        f"module {{}} {{-# external_resources: {{g: {{{entries}}}}} #-}}"
    )
    mw.save(mw.load(tmp_path / "in.mlir"), tmp_path / f"m.{suffix}")
    mw.save(mw.load(tmp_path / f"m.{suffix}"), tmp_path / "out.mlir")
    assert entries in " ".join((tmp_path / "out.mlir").read_text().split())


def test_declared_alignment_survives_a_split(ir, tmp_path):
    module = create_attribute_module(ir, w=mw.resource(np.int8([1, 2]), "w", alignment=8))
    mw.save(module, tmp_path / "m.mlir", weights=tmp_path / "w.safetensors")
    assert '"0x080000000102"' in str(
        mw.load(tmp_path / "m.mlir", weights=tmp_path / "w.safetensors")
    )


def test_deduplicate_merges_module_attributes(ir):
    module = create_attribute_module(ir, a=mw.resource(A, "a"), b=mw.resource(A.copy(), "b"))
    assert (transforms.deduplicate(module), list(mw.weights(module))) == (1, ["a"])


def test_split_does_not_replace_the_only_copy_of_a_weight(host, tmp_path):
    path, weights = tmp_path / "m.mlir", tmp_path / "w.safetensors"
    mw.save(create_plain_program(host, w=A), path, weights=weights)
    before = weights.read_bytes()
    with pytest.raises(ValueError, match="would lose 'w'"):
        mw.save(mw.load(path, context=create_context(host)), path, weights=weights)
    assert weights.read_bytes() == before


@pytest.mark.parametrize("name", ["cast", "outline"])
def test_work_is_linear_in_nested_modules_that_share_a_symbol(c_api_ir, name):
    def count_calls(module_count):
        body = format_global("w", "dense<[0.5, {0}.0]>").replace(MATRIX, "tensor<2xf32>")
        body += "%0 = ml_program.global_load_const @w : tensor<2xf32>"
        text = "".join(f"module {{ {body.format(i)} }}" for i in range(module_count))
        module, events = c_api_ir.Module.parse(text), []
        arguments = (module, "bf16") if name == "cast" else (module,)
        sys.setprofile(lambda *_: events.append(None))
        count = getattr(transforms, name)(*arguments, min_bytes=0)
        sys.setprofile(None)
        assert count == module_count
        return len(events)

    assert count_calls(1000) < 11 * count_calls(100)
