"""Real CUDA arrays. It needs a GPU, CuPy, and the CUDA builds of torch and JAX."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import jax
import numpy as np
import pytest
import torch
import transformers

import mlir_weights as mw
from mlir_weights.importers import fx
from support import (
    BF16,
    TYPES,
    LazyMapping,
    assert_same,
    create_context,
    create_module,
    create_random_array,
    get_address,
    get_printed_blobs,
)

COMMON = ["i1", "i8", "ui8", "i16", "i32", "ui32", "f16", "f32", "complex<f32>"]
NARROW = ["bf16", "f8E4M3FN", "f8E5M2"]
WIDE = ["i64", "f64", "complex<f64>"]
UPLOADS = {
    "torch": lambda array: mw.view(array).torch().cuda(),
    "jax": lambda array: jax.device_put(array, jax.devices("gpu")[0]),
    "cupy": cupy.asarray,
}
NAMES = {
    "torch": COMMON + NARROW + WIDE,
    "jax": [*COMMON, *NARROW, "i4", "ui4", "f4E2M1FN"],
    "cupy": [*COMMON, *WIDE, "bf16"],
}


@pytest.fixture(params=["torch_mlir", "jaxlib.mlir"])
def host(request):
    return request.param


@pytest.fixture(params=UPLOADS)
def upload(request):
    return UPLOADS[request.param]


def get_first_values(attributes):
    return [mw.view(each).numpy().flat[0] for each in attributes.values()]


@pytest.mark.parametrize(("framework", "name"), [(f, n) for f in NAMES for n in NAMES[f]])
def test_download_is_bit_exact(ir, framework, name):
    source = create_random_array(name, (33, 65))
    on_device = UPLOADS[framework](source)
    attribute = mw.resource(on_device, "w")
    assert_same(mw.view(attribute), source)
    assert get_printed_blobs(create_module(ir, {"v": on_device})) == {"v": source.tobytes()}
    assert_same(mw.view(on_device), source)
    with pytest.raises(ValueError, match="'w' without a copy: it is on"):
        mw.resource(on_device, "w", copy=False)


@pytest.mark.parametrize(
    "select",
    [lambda a: a.T, lambda a: a[1::2, 3:], lambda a: a[:0], lambda a: a[2, 3:4].reshape(())],
)
def test_layouts_and_conversion(ir, upload, select):
    source = np.random.default_rng(0).random((33, 65), np.float32)
    on_device, expected = select(upload(source)), select(source)
    assert_same(mw.view(mw.dense(on_device)), expected)
    assert_same(mw.view(mw.resource(on_device, "w", dtype="bf16")), expected.astype(BF16))
    assert_same(mw.convert(on_device, "bf16"), expected.astype(BF16))


@pytest.mark.parametrize("name", [*NAMES["torch"], "f4E2M1FN"])
def test_large_torch_tensors(ir, name):
    source = create_random_array(name, (5, 2731, 2734))
    assert_same(mw.view(mw.resource(UPLOADS["torch"](source), "w")), source)


def test_large_transpose_is_not_copied_whole_on_the_device():
    tensor = torch.rand(8191, 8209, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    view = mw.view(tensor.T)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < tensor.nbytes / 4
    assert torch.equal(view.torch(), tensor.cpu().T)


def test_concurrent_downloads():
    tensors = [torch.full((5_000_000,), float(i), device="cuda") for i in range(32)]
    with ThreadPoolExecutor(8) as pool:
        for i, view in enumerate(pool.map(mw.view, tensors)):
            assert (view.numpy() == i).all()


@pytest.mark.parametrize("size", [64, 100_000])
def test_copy_may_be_mutable(ir, upload, size):
    source = np.arange(size, dtype=np.float32)
    assert_same(mw.view(mw.resource(upload(source), "w", copy=True, is_mutable=True)), source)


def test_torch_flags_and_packing(ir):
    source = np.complex64([1 + 2j, 3 - 4j])
    lazy = UPLOADS["torch"](source).conj()
    assert_same(mw.view(lazy), source.conj())
    assert_same(mw.view(lazy.imag), -source.imag)
    assert_same(mw.view(lazy.expand(3, 2)), np.broadcast_to(source.conj(), (3, 2)))
    nibbles = create_random_array("f4E2M1FN", (3, 8))
    assert_same(mw.view(mw.resource(UPLOADS["torch"](nibbles), "w")), nibbles)


def test_lazily_loaded_arrays_are_not_tied(ir, upload):
    tied = upload(np.full(1000, 7, np.float32))
    arrays = LazyMapping(20, lambda i: tied if i >= 18 else upload(np.full(1000, i, np.float32)))
    attributes = mw.resources(arrays)
    assert get_first_values(attributes) == [*range(18), 7, 7]
    assert len(set(attributes.values())) == 19


def test_download_retains_no_device_memory(ir):
    size, before = 1 << 22, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    arrays = LazyMapping(16, lambda i: torch.full((size,), i, dtype=torch.uint8, device="cuda"))
    assert get_first_values(mw.resources(arrays)) == [*range(16)]
    assert torch.cuda.max_memory_allocated() - before <= 2 * size
    state = dict(arrays)
    attributes = mw.resources(mw.donatable(state))
    assert (state, torch.cuda.memory_allocated()) == ({}, before)
    assert get_first_values(attributes) == [*range(16)]


@pytest.mark.parametrize("size", [1000, 10_000_000])
def test_download_waits_for_stream(ir, size):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(size, device="cuda").add_(1)
        torch.cuda._sleep(200_000_000)
        assert_same(mw.view(tensor.add_(1)), np.full(size, 2, np.float32))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.zeros(1000, np.float32)
        array += 1
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        array += 1
        assert_same(mw.view(array), np.full(1000, 2, np.float32))


def test_pinned_memory_is_borrowed_and_stays_pinned(ir):
    tensor = torch.arange(1 << 16, dtype=torch.float32).pin_memory()
    view = mw.view(mw.resource(tensor, "w", copy=False))
    assert view.data_ptr == tensor.data_ptr()
    assert tensor.is_pinned()
    assert torch.equal(tensor.to("cuda", non_blocking=True).cpu(), tensor)
    del tensor
    assert torch.zeros(1 << 16).pin_memory().data_ptr() != view.data_ptr
    assert_same(view, np.arange(1 << 16, dtype=np.float32))


def test_managed_memory_is_copied(ir):
    array = cupy.ndarray(100, np.float32, cupy.cuda.malloc_managed(400))
    array[:] = 3
    attribute = mw.resource(array, "w")
    array[:] = 4
    cupy.cuda.Device().synchronize()
    assert_same(mw.view(attribute), np.full(100, 3, np.float32))


def test_capsules(ir):
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(3, device="cuda"))
    assert_same(mw.view(capsule), np.ones(3, np.float32))
    with pytest.raises(ValueError, match="device type 2.*Pass the array itself"):
        mw.view(cupy.ones(3).__dlpack__())


def test_attribute_survives_moving_model_to_device(ir):
    model = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    expected = mw.view(model.weight).numpy().copy()
    attribute = mw.resource(model.weight, "w")
    torch.nn.init.zeros_(model.cuda().weight)
    assert_same(mw.view(attribute), expected)


@pytest.mark.parametrize("size", [64, 10_000_000])
def test_default_device_is_ignored(ir, size):
    source = np.ones(size, np.float32)
    with torch.device("cuda"):
        assert mw.view(source).torch().data_ptr() == get_address(source)
        assert_same(mw.view(mw.resource(torch.ones(size), "w")), source)
    assert {device.platform for device in mw.view(source).jax().devices()} == {"cpu"}


def test_files_and_attach(ir, upload, tmp_path):
    source = create_random_array("f16", (5, 7))
    mw.save_checkpoint({"w": upload(source)}, tmp_path / "w.safetensors")
    assert_same(mw.open_checkpoint(tmp_path / "w.safetensors")["w"], source)
    module = create_module(ir, {"w": np.zeros((5, 7), TYPES["f16"])})
    mw.attach(module, {"w": upload(source)})
    assert_same(mw.weights(module)["w"], source)


def test_torch_file_saved_from_the_device(tmp_path):
    source = create_random_array("bf16", (5, 7))
    torch.save({"w": UPLOADS["torch"](source)}, tmp_path / "w.pt")
    assert_same(mw.open_checkpoint(tmp_path / "w.pt")["w"], source)


def test_model_on_the_device_imports():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model = transformers.BertForMaskedLM(config).eval().to("cuda", torch.bfloat16)
    example = torch.ones(1, 4, dtype=torch.int64, device="cuda")
    program = torch.export.export(model, (example,), {"return_dict": False})
    module = fx.import_program(program, context=create_context("torch_mlir"))
    state = model.state_dict()
    found = {name: view for name, view in mw.weights(module).items() if name in state}
    assert len(found) == len(list(model.parameters()))
    for name, view in found.items():
        assert torch.equal(view.torch(), state[name].cpu())


@pytest.mark.parametrize("size", [0, 8])
def test_shrunk_storage_is_rejected(ir, size):
    tensor = torch.ones(1000, device="cuda")
    tensor.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=f"'w'.*shrunk to {size} bytes"):
        mw.resource(tensor, "w")
    assert torch.ones(2, device="cuda").sum() == 2
