"""weights, attach, save, load and transfer."""

import os

import numpy as np
import pytest
import safetensors.numpy

import mlir_weights as mw
from support import (
    TYPES,
    ReleaseCounter,
    append_blobs,
    assert_same,
    bf16,
    create_attribute_module,
    create_context,
    create_module,
    create_random_array,
    get_address,
    get_printed_blobs,
    has_type,
)

NESTED = """
module {
  "test.outer"() ({
    "test.inner"() {a = dense_resource<a> : tensor<2xf32>} : () -> ()
  }) {list = [1, {deep = [dense_resource<b> : tensor<3xi32>]}], again = dense_resource<a> :
      tensor<2xf32>, complex = dense<(1.0, 2.0)> : tensor<2xcomplex<f32>>} : () -> ()
}"""
ARRAYS = {"a": np.float32([1, 2]), "b": np.int32([3, 4, 5])}


@pytest.fixture(params=["m.mlirbc", "m.mlir"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def module(ir):
    return ir.Module.parse(append_blobs(NESTED, **ARRAYS))


def assert_weights(module, arrays):
    actual = mw.weights(module)
    assert set(actual) == set(arrays)
    for name, array in arrays.items():
        assert_same(actual[name], array)


def assert_printed(module, arrays):
    assert sorted(get_printed_blobs(module).values()) == sorted(
        a.tobytes() for a in arrays.values()
    )


def test_weights_finds_nested_resources(module):
    for root in (module, module.operation, module.body.operations[0]):
        assert_weights(root, ARRAYS)
    assert_weights(module.body.operations[0].regions[0].blocks[0].operations[0], {"a": ARRAYS["a"]})


def test_non_module_raises_type_error():
    with pytest.raises(TypeError, match="expected an MLIR Module, Operation or OpView, got str"):
        mw.weights("module {}")


def test_repeated_attach_replaces_weights(ir):
    module = ir.Module.parse(NESTED)
    for step in range(3):
        arrays = {name: array + step for name, array in ARRAYS.items()}
        mw.attach(module, arrays | {"extra": None})
        assert_weights(module, arrays)
        assert_printed(module, arrays)
        assert mw.weights(module)["a"].data_ptr == get_address(arrays["a"])


def test_attach_reports_all_errors_and_changes_nothing(ir):
    module = create_module(ir, {name: bf16([i, i]) for i, name in enumerate("abcde")})
    before = str(module)
    given = {"a": bf16([7, 7]), "b": np.float16([1, 2]), "c": bf16([[1, 2]] * 2)}
    with pytest.raises(ValueError, match=r"'d', 'e'.*'b' is tensor<2xbf16>.*2xf16.*'c'.*2x2xbf16"):
        mw.attach(module, given)
    assert str(module) == before


def test_attach_error_explains_parser_renaming(ir, module):
    with pytest.raises(ValueError, match=r"'a_1'.*parse in a new context"):
        mw.attach(ir.Module.parse(NESTED), ARRAYS)


@pytest.mark.parametrize(
    ("type_", "array", "is_compatible"),
    [
        ("2x1x1xf32", np.float32([1, 2]), True),
        ("2xi8", np.uint8([200, 1]), True),
        ("2xi8", np.array([True, False]), True),
        ("2xsi8", np.uint8([200, 1]), False),
        ("2xui8", np.int8([-1, 1]), False),
        ("2xi1", np.uint8([2, 1]), False),
        ("2x3xf32", np.ones((3, 2), np.float32), False),
        ("*xf32", np.float32([1]), False),
    ],
)
def test_attach_checks_type_compatibility(ir, type_, array, is_compatible):
    module = create_attribute_module(
        ir, w=ir.Attribute.parse(f"dense_resource<w> : tensor<{type_}>")
    )
    if is_compatible:
        mw.attach(module, {"w": array})
        assert get_printed_blobs(module) == {"w_1": array.tobytes()}
    else:
        with pytest.raises(ValueError, match="but was given"):
            mw.attach(module, {"w": array})


def create_two_type_module(ir, second):
    uses = f"t.a = dense_resource<w> : tensor<4xf32>, t.b = dense_resource<w> : tensor<{second}>"
    return ir.Module.parse(f"module attributes {{{uses}}} {{}}")


def test_attach_checks_every_type_of_shared_blob(ir):
    with pytest.raises(ValueError, match="is tensor<4xf32> and tensor<9xf32>"):
        mw.attach(create_two_type_module(ir, "9xf32"), {"w": np.ones(4, np.float32)})


def test_blob_with_two_types_stays_shared(ir, host, path):
    module, array = create_two_type_module(ir, "2x2xf32"), np.float32([1, 2, 3, 4])
    for step in range(4):
        if step == 2:
            mw.attach(module, {"w": array})
        mw.save(module, path)
        module = mw.load(path, context=create_context(host))
        assert list(mw.weights(module)) == ["w"]
    assert get_printed_blobs(ir.Module.parse(path.read_bytes(), ir.Context())) == {
        "w": array.tobytes()
    }


def test_non_strict_attach_replaces_subset(module):
    mw.attach(module, {"a": np.float32([8, 9])}, strict=False)
    assert_weights(module, ARRAYS | {"a": np.float32([8, 9])})


def test_stock_mlir_parses_saved_module(ir, host, module, path):
    mw.save(module, path)
    assert str(ir.Module.parse(path.read_bytes(), create_context(host))) == str(module)


def test_load_reads_stock_mlir_output(host, module, path):
    with path.open("wb") as file:
        if path.suffix == ".mlir":
            module.operation.print(file=file, binary=True, enable_debug_info=True)
        else:
            module.operation.write_bytecode(file)
    assert str(mw.load(path, context=create_context(host))) == str(module)


@pytest.mark.parametrize("split", [False, True])
def test_repeated_round_trips_preserve_text(ir, host, path, split):
    names = ["w", "w_1", "a/b:0", "0", 'é "q"', "x> : y", "_$41", "{-#"]
    module = create_module(ir, {name: bf16([i, 1]) for i, name in enumerate(names)})
    before, weights = str(module), path.with_name("w.safetensors") if split else None
    for _ in range(3):
        mw.save(module, path, weights=weights)
        module = mw.load(path, weights=weights, context=create_context(host))
        assert str(module) == before


def test_round_trips_in_one_context_preserve_names(module, path):
    mw.save(module, path)
    first = path.read_bytes()
    for _ in range(3):
        module = mw.load(path)
        assert_weights(module, ARRAYS)
        mw.save(module, path)
    assert path.suffix == ".mlirbc" or path.read_bytes() == first


def test_split_output_is_readable_by_stock_libraries(ir, host, module, path):
    before, weights = str(module), path.with_name("w.safetensors")
    mw.save(module, path, weights=weights)
    assert str(module) == before
    stock = ir.Module.parse(path.read_bytes(), create_context(host))
    assert stock.operation.verify()
    assert get_printed_blobs(stock) == {}
    assert_weights(mw.load(path, weights=safetensors.numpy.load_file(weights)), ARRAYS)
    with pytest.raises(ValueError, match="no tensor was given for 'b'"):
        mw.load(path, weights={"a": ARRAYS["a"]})
    with pytest.raises(ValueError, match="'a' has no data"):
        mw.weights(mw.load(path))["a"]


def test_every_type_survives_a_split(ir, path):
    arrays = {name: create_random_array(name, (3, 3)) for name in TYPES if has_type(ir, name)}
    mw.save(create_module(ir, arrays), path, weights=path.with_name("w"))
    assert_weights(mw.load(path, weights=path.with_name("w")), arrays)


def test_bytecode_stays_mapped(ir, tmp_path):
    mw.save(create_module(ir, {"w": bf16([1, 2])}), tmp_path / "m.mlirbc")
    tensor = mw.weights(mw.load(tmp_path / "m.mlirbc"))["w"]
    with open("/proc/self/maps") as maps:
        [span] = [line.split()[0] for line in maps if str(tmp_path) in line]
    assert tensor.data_ptr in range(*(int(end, 16) for end in span.split("-")))


def test_save_over_loaded_file(ir, host, path):
    arrays = {"w": create_random_array("bf16", (100_000,))}
    mw.save(create_module(ir, arrays), path)
    loaded = [mw.load(path)]
    if hasattr(ir.Module, "parseFile"):
        loaded.append(ir.Module.parseFile(str(path), create_context(host)))
    for module in loaded:
        mw.save(module, path)
    for module in (*loaded, mw.load(path)):
        assert_weights(module, arrays)


def test_bytecode_of_page_aligned_source_parses_from_memory(ir, host, tmp_path):
    arrays = {"w": mw.convert(np.ones(4 << 20, np.float32), "bf16").numpy()[:9]}
    assert get_address(arrays["w"]) % 4096 == 0
    mw.save(create_module(ir, arrays), tmp_path / "m.mlirbc")
    data = (tmp_path / "m.mlirbc").read_bytes()
    for _ in range(30):
        assert_printed(ir.Module.parse(data), arrays)
    assert_weights(mw.load(tmp_path / "m.mlirbc"), arrays)


def test_explicit_alignment_is_kept(ir, path):
    mw.save(create_attribute_module(ir, w=mw.resource(bf16([1, 2]), "w", alignment=4096)), path)
    assert mw.weights(mw.load(path))["w"].data_ptr % 4096 == 0


def test_irregular_blobs_round_trip(ir, host, path):
    text = """module attributes {
      test.short = dense_resource<short> : tensor<9xf32>,
      test.empty = dense_resource<empty> : tensor<0xf32>,
      test.wide = dense_resource<wide> : tensor<1xi128>,
      test.one = dense_resource<both> : tensor<2xi32>,
      test.two = dense_resource<both> : tensor<2xf32>
    } {}"""
    blobs = {"short": np.ones(1), "empty": np.ones(0), "wide": np.ones(2), "both": np.ones(1) * 3}
    module = ir.Module.parse(append_blobs(text, **blobs))
    for weights in (None, path.with_name("w")):
        mw.save(module, path, weights=weights)
        loaded = mw.load(path, weights=weights, context=create_context(host))
        assert set(get_printed_blobs(loaded).values()) == {
            blob.tobytes() for blob in blobs.values()
        }


def test_resource_in_opaque_attribute_round_trips(ir, host, path):
    text = "module attributes {test.d = distinct[0]<dense_resource<w> : tensor<2xf32>>} {}"
    module = ir.Module.parse(append_blobs(text, w=ARRAYS["a"]))
    mw.save(module, path)
    for copy in (
        mw.load(path, context=create_context(host)),
        mw.transfer(module, create_context(host)),
    ):
        assert get_printed_blobs(copy) == {"w": ARRAYS["a"].tobytes()}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: '// dense_resource<no> {-# builtin: { a: "0x" "\n' + text,
        lambda text: text.replace("dense_resource<a>", 'dense_resource < "a" >'),
        lambda text: text.replace("803f", "803F").replace(", b:", ', // "note"\n b :'),
    ],
    ids=["CRLF", "BOM", "comment", "spacing", "blob layout"],
)
def test_load_accepts_text_formatting_variants(ir, tmp_path, change):
    (tmp_path / "M.MLIR").write_bytes(change(append_blobs(NESTED, **ARRAYS)).encode())
    assert_weights(mw.load(tmp_path / "M.MLIR"), ARRAYS)


def test_truncated_bytecode_is_rejected(module, tmp_path):
    path = tmp_path / "m.mlirbc"
    mw.save(module, path)
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"m\.mlirbc"):
            mw.load(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("module {\n  oops\n}", "line 2:3"),
        (append_blobs(NESTED, **ARRAYS).replace("803f", "80zz"), "'a' is corrupt: .* hexadecimal"),
        (append_blobs(NESTED, **ARRAYS).replace("0x08", "0x03"), "alignment"),
        (append_blobs(NESTED, **ARRAYS)[:-20], "unterminated"),
    ],
    ids=["syntax", "hex", "alignment", "truncated"],
)
def test_invalid_text_is_rejected(ir, tmp_path, text, cause):
    (tmp_path / "m.mlir").write_text(text)
    with pytest.raises(ValueError, match=cause):
        mw.load(tmp_path / "m.mlir")


def test_parse_error_in_non_utf8_text(c_api_ir, tmp_path):
    (tmp_path / "m.mlir").write_bytes(b'"test.caf\xe9"() : () ->')
    with pytest.raises(ValueError, match=r"cannot parse .*m\.mlir"):
        mw.load(tmp_path / "m.mlir", context=c_api_ir.Context())


def test_invalid_destination_is_rejected(module, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.mlirbc"):
        mw.save(module, tmp_path / "m.bin")
    with pytest.raises(ValueError, match="Name two files"):
        mw.save(module, tmp_path / "m.mlir", weights=tmp_path / "m.mlir")
    with pytest.raises(ValueError, match="is a module's name"):
        mw.save(module, tmp_path / "m.mlir", weights=tmp_path / "input.mlirbc")
    with pytest.raises(FileNotFoundError, match=r"absent/m\.mlir"):
        mw.save(module, tmp_path / "absent/m.mlir", weights=tmp_path / "w")
    assert os.listdir(tmp_path) == []


def test_saving_keeps_a_symlink_and_the_mode(module, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link.mlir"
    real.touch(0o600)
    link.symlink_to(real)
    mw.save(module, link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert_weights(mw.load(real), ARRAYS)


def test_transfer_frees_replaced_weights_and_copies_nothing(bindings, host):
    old, new = ReleaseCounter(), bf16([5, 6, 7, 8])
    module = create_module(bindings, {"w": old.create_array()}, create_context(host))
    mw.attach(module, {"w": new})
    assert old.count == 0
    module = mw.transfer(module, create_context(host))
    assert old.count == 1
    assert get_printed_blobs(module) == {"w": new.tobytes()}
    assert mw.weights(module)["w"].data_ptr == get_address(new)


def test_transfer_of_parsed_weights_outlives_their_module(bindings, host):
    module = bindings.Module.parse(append_blobs(NESTED, **ARRAYS), create_context(host))
    before = module.operation.get_asm(enable_debug_info=True)
    module = mw.transfer(module, create_context(host))
    assert module.operation.get_asm(enable_debug_info=True) == before


def test_transfer_rejects_unregistered_dialect(ir, module):
    with pytest.raises(ValueError, match="Register the module's dialects"):
        mw.transfer(module, ir.Context())
