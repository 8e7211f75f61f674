"""The safetensors quantization schemes, against their definitions in numpy."""

import json
import os

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights._arrays import lazy
from mlir_weights._arrays.sources import get_sources
from mlir_weights.checkpoints._quantization import convert_sources, dequantize_sources
from support import (
    BF16,
    TYPES,
    assert_same,
    create_header_entry,
    create_random_array,
    encode_safetensors,
    run_python,
)

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MXFP4 = {"quant_method": "mxfp4"}
CODES = np.ones((130, 256), TYPES["f8E4M3FN"])
BLOCK_FP8 = {"a.weight": CODES, "a.weight_scale_inv": np.ones((2, 2), "f4")}
PACKED_INT4 = {
    "a.weight_packed": np.zeros((4, 2), "i4"),
    "a.weight_scale": np.ones((4, 2), BF16),
    "a.weight_shape": np.int64([4, 16]),
}


def create_int4_scheme(targets=("Linear",), **weights):
    arguments = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 8} | weights
    groups = {"group_0": {"targets": targets, "weights": arguments}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def convert_arrays(arrays, scheme, dtype="bf16", overflow="raise"):
    config = {"quantization_config": scheme}
    return convert_sources(get_sources(arrays), dtype, config, "model.safetensors", overflow)


def create_scales(shape):
    return np.random.default_rng(1).uniform(0.01, 2, shape).astype("f4")


def create_float8(shape):
    codes = create_random_array("f8E4M3FN", shape)
    codes[np.isnan(codes)] = 1
    return codes


def unpack_float4(data):
    nibbles = np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)
    return nibbles.view(TYPES["f4E2M1FN"]).astype("f4")


def expand_scales(scales, block_shape, shape):
    expanded = scales.astype("f4").repeat(block_shape[0], -2).repeat(block_shape[1], -1)
    return expanded[..., : shape[-2], : shape[-1]]


def assert_weight_equals(weight, expected):
    chunks = [chunk.numpy().ravel() for chunk in weight.iterate_chunks()]
    assert weight.shape == expected.shape
    assert max(map(len, chunks)) <= lazy.CHUNK_ELEMENTS
    assert_same(weight.materialize(), expected)
    assert_same(np.concatenate(chunks), expected.ravel())


@pytest.mark.parametrize(
    ("shape", "block_shape"),
    [
        ((1, 1), (128, 128)),
        ((130, 257), (128, 128)),
        ((3, 67, 45), (16, 7)),
        ((5, 4099), (1, 1)),
        ((7, 2500), (2, 32)),
        ((2, 1001, 2111), (128, 128)),
    ],
)
def test_block_fp8_with_partial_blocks(kernels, shape, block_shape):
    codes = create_float8(shape)
    scales = create_scales((*shape[:-2], *-(-np.array(shape[-2:]) // block_shape)))
    scheme = FP8 | {"weight_block_size": block_shape}
    weights = convert_arrays({"a.weight": codes, "a.weight_scale_inv": scales}, scheme)
    expected = codes.astype("f4") * expand_scales(scales, block_shape, shape)
    assert list(weights) == ["a.weight"]
    assert_weight_equals(weights["a.weight"], expected.astype(BF16))


@pytest.mark.parametrize("scale_shape", [(), (1,), (33,), (33, 1)])
@pytest.mark.parametrize("scheme", [{"quant_method": "fp8"}, NVFP4 | {"quant_algo": "FP8"}])
def test_fp8_with_tensor_or_channel_scale(kernels, scheme, scale_shape):
    codes, scales = create_float8((33, 33)).T, create_scales(scale_shape)
    arrays = {"a.weight": codes, "a.weight_scale": scales, "a.input_scale": create_scales(())}
    weights = convert_arrays(arrays, scheme, "f32")
    assert list(weights) == ["a.weight"]
    assert_weight_equals(weights["a.weight"], codes.astype("f4") * scales.reshape(-1, 1))


def test_modelopt_nvfp4_multiplies_by_global_scale(kernels):
    data, scales = create_random_array("ui8", (37, 1128)), create_float8((37, 141))
    global_scale = np.float32(0.0123)
    arrays = {"a.weight": data, "a.weight_scale": scales, "a.weight_scale_2": global_scale}
    expected = unpack_float4(data) * (scales.astype("f4") * global_scale).repeat(16, -1)
    assert_weight_equals(convert_arrays(arrays, NVFP4, "f32")["a.weight"], expected)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 37, 5), (2, 1031, 65)])
def test_mxfp4_experts_are_transposed(kernels, shape):
    blocks = create_random_array("ui8", (*shape, 16))
    exponents = create_random_array("ui8", shape) % 250
    weights = convert_arrays({"up_blocks": blocks, "up_scales": exponents}, MXFP4)
    values = np.ldexp(unpack_float4(blocks), exponents[..., None].astype(int) - 127)
    assert list(weights) == ["up"]
    assert_weight_equals(weights["up"], values.reshape(*shape[:2], -1).swapaxes(1, 2).astype(BF16))


@pytest.mark.unsanitized
def test_saving_dequantized_weight_takes_bounded_memory(tmp_path):
    """The source is a sparse file of 128 MiB, and the result has 512 MiB."""
    shape, blocks_size, scales_size = [2, 1 << 14, 256], 128 << 20, 8 << 20
    header = {
        "up_blocks": create_header_entry("U8", [*shape, 16], 0, blocks_size),
        "up_scales": create_header_entry("U8", shape, blocks_size, blocks_size + scales_size),
    }
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.truncate(file.write(encode_safetensors(header)) + blocks_size + scales_size)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": MXFP4}))
    code = """
        import resource
        # Anonymous mappings count against this limit, and read-only file mappings do not.
        limit = int(read_status_mib("VmData") + 128) << 20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        weights = mw.open_checkpoint(sys.argv[1], dtype="bf16")
        mw.save_checkpoint(weights, "/dev/null")
        try:
            weights["up"]
        except MemoryError:
            print("only chunks fit")
    """
    environment = os.environ | {"MLIR_WEIGHTS_NUM_THREADS": "2"}
    assert run_python(code, tmp_path, env=environment) == "only chunks fit\n"


def test_only_floats_and_quantized_weights_change():
    arrays = {"bias": np.float32([1.5]), **BLOCK_FP8, "ids": np.arange(2), "norm": np.ones(2, BF16)}
    sources, config = get_sources(arrays), {"text_config": {"quantization_config": FP8}}
    converted = convert_sources(sources, "bf16", config, "model.safetensors")
    assert list(converted) == ["bias", "a.weight", "ids", "norm"]
    assert_same(converted["bias"].materialize(), np.array([1.5], BF16))
    assert [converted[name] is sources[name] for name in ("ids", "norm")] == [True, True]
    dequantized = dequantize_sources(sources, config, "model.safetensors")
    assert dequantized["bias"] is sources["bias"]
    narrowed = dequantized["a.weight"].with_element("f16", "raise")
    assert_same(narrowed.materialize(), CODES.astype("f2"))
    assert_same(dequantized["a.weight"].materialize(), CODES.astype("f4"))


def test_unquantized_names_need_no_configuration():
    arrays = {"a.weight": CODES, "norm.weight": np.ones(2, "f4"), "norm.scale": np.ones(2, "f4")}
    assert list(convert_arrays(arrays, None)) == list(arrays)


def test_scaled_value_is_checked_for_overflow():
    arrays = BLOCK_FP8 | {"a.weight_scale_inv": np.full((2, 2), 70000, "f4")}
    with pytest.raises(ValueError, match=r"cannot convert 70000\.0 in 'a\.weight' to f16"):
        convert_arrays(arrays, FP8, "f16")["a.weight"].materialize()
    saturated = convert_arrays(arrays, FP8, "f16", "saturate")["a.weight"]
    assert mw.view(saturated.materialize()).numpy().min() == 65504


def test_named_target_takes_precedence_over_class():
    scheme = create_int4_scheme(group_size=9)
    scheme["config_groups"]["named"] = create_int4_scheme(["re:a$"])["config_groups"]["group_0"]
    arrays = PACKED_INT4 | {"a.weight_scale": np.float32([[1, 2]] * 4)}
    expected = np.array([[-8] * 8 + [-16] * 8] * 4, BF16)
    assert_weight_equals(convert_arrays(arrays, scheme)["a.weight"], expected)


@pytest.mark.parametrize(
    ("arrays", "scheme", "message"),
    [
        (BLOCK_FP8, None, "'a.weight' has the scale 'a.weight_scale_inv', but there is no quant"),
        (PACKED_INT4, None, "'a.weight_packed' has the scale 'a.weight_scale'"),
        ({"a.qweight": np.int32([1]), "a.scales": np.float16([1])}, None, "has the scale"),
        ({"a_blocks": np.uint8([1]), "a_scales": np.uint8([1])}, None, "has the scale"),
        (BLOCK_FP8, MXFP4, "quantization_config does not describe it"),
        (BLOCK_FP8, {"quant_method": "gptq"}, "quant_method 'gptq' is not supported"),
        (BLOCK_FP8, NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ' is not supported"),
        (BLOCK_FP8, "fp8", "quantization_config must be an object"),
        (BLOCK_FP8, FP8 | {"weight_block_size": [0, 1]}, r"two positive integers, got \[0, 1\]"),
        (BLOCK_FP8, FP8 | {"weight_block_size": [64, 64]}, r"shape \(2, 2\), .* needs \(3, 4\)"),
        ({"a.weight": CODES}, FP8, "'a.weight_scale_inv' is missing"),
        (BLOCK_FP8 | {"a.weight": CODES[0]}, FP8, "at least two dimensions"),
        (BLOCK_FP8 | {"a.weight_scale_inv": np.ones((2, 2), "i4")}, FP8, "must be a float"),
        ({"a.weight": np.ones((1, 8), "u1"), "a.weight_scale": CODES[:1, :1]}, NVFP4, "scale_2'"),
        ({"a_blocks": np.ones((1, 1, 1, 16), "u1")}, MXFP4, "'a_scales' is missing"),
        ({"a_blocks": np.ones((1, 1, 1, 8), "u1")}, MXFP4, "must be ui8 of shape"),
        (PACKED_INT4, create_int4_scheme(symmetric=False), "'a.weight_zero_point' is missing"),
        (PACKED_INT4, create_int4_scheme(num_bits=3), "must have 4 or 8 bits"),
        (PACKED_INT4, create_int4_scheme(num_bits=8), "does not match 8-bit data"),
        (PACKED_INT4, create_int4_scheme(strategy="token"), "strategy 'token' is not supported"),
        (PACKED_INT4, create_int4_scheme(["re:b"]), "no entry of config_groups targets"),
        (PACKED_INT4, create_int4_scheme(["re:("]), "targets must list names or patterns"),
        (PACKED_INT4, create_int4_scheme() | {"format": "marlin-24"}, "'marlin-24' is not supp"),
        (PACKED_INT4, create_int4_scheme() | {"transform_config": {"a": 1}}, "stored rotated"),
        (PACKED_INT4 | {"a.weight_g_idx": np.arange(16)}, create_int4_scheme(), "weight_g_idx"),
        (PACKED_INT4 | {"a.weight": np.ones(1)}, create_int4_scheme(), "it has both"),
        (
            PACKED_INT4 | {"a.weight_zero_point": np.zeros((2, 2), "i4")},
            create_int4_scheme(),
            r"packed zero point of 'a.weight' has shape \(2, 2\)",
        ),
    ],
)
def test_invalid_checkpoint_names_cause(arrays, scheme, message):
    with pytest.raises(ValueError, match=f"cannot dequantize model.safetensors: .*{message}"):
        convert_arrays(arrays, scheme)


def test_invalid_arguments_raise_before_reading():
    with pytest.raises(ValueError, match="dtype= must be a floating-point type, got i8"):
        convert_arrays(BLOCK_FP8, FP8, "i8")
    with pytest.raises(ValueError, match="overflow= must be"):
        convert_arrays(BLOCK_FP8, FP8, "f16", "clamp")
