"""Checkpoints that are converted and written in chunks, and read from pipes."""

import io
import os
import threading

import gguf
import numpy as np
import pytest
from onnx import numpy_helper

import mlir_weights as mw
from checkpoint_support import finish_gguf, save_onnx
from mlir_weights._arrays.lazy import CHUNK_ELEMENTS
from mlir_weights.checkpoints._open import open_tensors, read_tensors
from mlir_weights.checkpoints._save import write_checkpoint
from support import BF16, TYPES, assert_same, bf16, create_random_array, run_python

SUFFIXES = [".safetensors", ".irpa"]


@pytest.mark.parametrize("suffix", [".gguf", ".onnx", ".PT", ".bin", ".npz", ".json", ".mlirbc"])
def test_suffix_of_another_format_is_rejected(tmp_path, suffix):
    with pytest.raises(ValueError, match=f"suffix '{suffix.lower()}'.*'.safetensors' or '.irpa'"):
        mw.save_checkpoint({"w": bf16([1])}, tmp_path / f"x{suffix}")
    assert not os.listdir(tmp_path)


def test_file_object_gets_safetensors(tmp_path):
    write_checkpoint({"w": mw.view(bf16([1]))}, file := io.BytesIO())
    mw.save_checkpoint({"w": bf16([1])}, tmp_path / "m.safetensors")
    assert file.getvalue() == (tmp_path / "m.safetensors").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("element", ["bf16", "f4E2M1FN"])
def test_strided_tensor_of_several_chunks(tmp_path, suffix, element):
    # A chunk of these rows has an odd number of elements, and so ends inside a packed byte.
    array = create_random_array(element, (1001, 2 * (CHUNK_ELEMENTS // 1001 + 3))).T
    mw.save_checkpoint({"layers": [{"w": array}], "b": bf16([1])}, tmp_path / f"m{suffix}")
    opened = mw.open_checkpoint(tmp_path / f"m{suffix}")
    assert_same(opened["layers.0.w"], array)
    assert_same(opened["b"], bf16([1]))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_open_with_dtype_converts_floats(tmp_path, suffix):
    array = np.random.default_rng(0).random(3 * CHUNK_ELEMENTS + 5, np.float32)
    mw.save_checkpoint({"w": array, "i": np.int32([7])}, tmp_path / "in")
    opened = mw.open_checkpoint(tmp_path / "in", dtype="bf16")
    mw.save_checkpoint(opened, tmp_path / f"out{suffix}")
    for tensors in (opened, mw.open_checkpoint(tmp_path / f"out{suffix}")):
        assert_same(tensors["w"], array.astype(BF16))
        assert_same(tensors["i"], np.int32([7]))


@pytest.mark.unsanitized
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_save_holds_no_whole_tensor(tmp_path, suffix):
    code = """
        from mlir_weights._io.writing import on_progress
        array = np.ones((1 << 12, 1 << 13), np.float32)
        mw.save_checkpoint({"w": array}, "in")
        lazy = mw.open_checkpoint("in", dtype="bf16")
        before, samples = read_status_mib("RssAnon"), []
        on_progress.set(lambda _: samples.append(read_status_mib("RssAnon")))
        mw.save_checkpoint({"w": array.T}, "strided" + sys.argv[1])
        mw.save_checkpoint(lazy, "lazy" + sys.argv[1])
        print(max(samples) - before)
    """
    assert float(run_python(code, suffix, cwd=tmp_path)) < 40  # The tensors have 128 and 64 MiB.


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "command",
    [
        "convert in --dtype bf16 -o out.irpa",
        "import in --dtype bf16 -o out.mlirbc",
        "attach bf16.mlirbc in --convert -o out.mlirbc",
        "opt f32.mlirbc --cast bf16 -o out.mlirbc",
    ],
)
def test_command_holds_no_whole_tensor(tmp_path, command):
    code = """
        from mlir_weights._cli import main
        from mlir_weights._io.writing import on_progress
        mw.save_checkpoint({"w": np.ones((1 << 12, 1 << 13), np.float32)}, "in")
        for dtype in ("f32", "bf16"):
            type_ = f"tensor<4096x8192x{dtype}>"
            value = f"value = dense_resource<w> : {type_}"
            text = f'%0 = "arith.constant"() {{{value}}} : () -> {type_}'
            context = create_context(HOSTS[0])
            module = sys.modules[HOSTS[0] + ".ir"].Module.parse(text, context)
            mw.attach(module, "in", convert=True)
            mw.save(module, f"{dtype}.mlirbc")
        del module, context
        before, samples = read_status_mib("RssAnon"), []
        on_progress.set(lambda _: samples.append(read_status_mib("RssAnon")))
        assert main(sys.argv[1:]) == 0
        print(max(samples) - before)
    """
    assert float(run_python(code, *command.split(), cwd=tmp_path)) < 40  # The result has 64 MiB.
    [output] = tmp_path.glob("out.*")
    assert 64 << 20 < output.stat().st_size < 65 << 20


def save_gguf(directory, array, **options):
    writer = gguf.GGUFWriter(directory / "m.gguf", "llama")
    writer.add_tensor("w", array, **options)
    finish_gguf(writer)
    return directory / "m.gguf"


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".gguf", ".onnx"])
def test_named_pipe_is_read_once(tmp_path, suffix):
    array, path = np.float32([1, 2]), tmp_path / f"m{suffix}"
    if suffix == ".gguf":
        path = save_gguf(tmp_path, array)
    elif suffix == ".onnx":
        path = save_onnx(tmp_path, numpy_helper.from_array(array, "w"))
    else:
        mw.save_checkpoint({"w": array}, path)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    assert_same(mw.open_checkpoint(pipe)["w"], array)


def test_gguf_blocks_are_marked_and_dequantized(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    blocks = gguf.quantize(values, kind := gguf.GGMLQuantizationType.Q8_0)
    path = save_gguf(tmp_path, blocks, raw_dtype=kind)
    expected = gguf.dequantize(blocks, kind)
    assert_same(mw.open_checkpoint(path)["w"], blocks)
    assert_same(mw.convert(mw.open_checkpoint(path)["w"], "f32"), expected)
    assert_same(mw.open_checkpoint(path, dtype="bf16")["w"], expected.astype(BF16))
    assert_same(open_tensors(path).dequantize()["w"].materialize(), expected)


def test_config_is_read_only_to_dequantize(tmp_path, monkeypatch):
    tensors = {"l.weight": np.ones((2, 2), TYPES["f8E4M3FN"]), "l.weight_scale": np.float32([3])}
    mw.save_checkpoint(tensors, path := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{")
    opened = open_tensors(tmp_path)
    assert set(opened) == set(tensors)
    with pytest.raises(ValueError, match="config.json has invalid JSON"):
        opened.dequantize()

    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    assert_same(opened.dequantize()["l.weight"].materialize(), np.full((2, 2), 3, np.float32))
    converted = open_tensors(tmp_path, "bf16")
    assert list(converted) == list(converted.dequantize()) == ["l.weight"]
    assert_same(converted["l.weight"], bf16([[3, 3], [3, 3]]))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="no quantization_config"):
        read_tensors("<stdin>", mw.view(path.read_bytes()), "bf16")


def test_overflow_while_saving_keeps_the_old_file(tmp_path):
    mw.save_checkpoint({"w": np.float32([70000])}, path := tmp_path / "m.safetensors")
    with pytest.raises(ValueError, match="'w'"):
        mw.save_checkpoint(mw.open_checkpoint(path, dtype="f16"), path)
    saturated = mw.open_checkpoint(path, dtype="f16", overflow="saturate")
    assert_same(saturated["w"], np.float16([65504]))
    assert_same(mw.open_checkpoint(path)["w"], np.float32([70000]))
