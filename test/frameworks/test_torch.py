import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.dlpack import to_dlpack

import mlir_weights as mw
from mlir_weights._arrays import cuda
from mlir_weights._arrays.torch import defer_download
from support import (
    TYPES,
    assert_same,
    bf16,
    create_attribute_module,
    create_random_array,
    get_printed_blobs,
    run_python,
)

SHARED = {name: getattr(torch, dtype.name, None) for name, dtype in TYPES.items()}
SHARED = {k: v for k, v in SHARED.items() if v is not None and k not in ("i2", "i4", "ui2", "ui4")}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "wrap", [lambda t: t, torch.nn.Parameter, to_dlpack, lambda t: t.as_subclass(Subclass)]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, FakeTensorMode])
def test_bf16_is_borrowed(ir, wrap, mode):
    source = torch.tensor([1, 2], dtype=torch.bfloat16)
    given = wrap(source)
    with mode():
        attribute = mw.resource(given, "w", copy=False)
    assert get_printed_blobs(create_attribute_module(ir, w=attribute)) == {
        "w": bytes.fromhex("803F0040")
    }
    assert mw.view(attribute).data_ptr == source.data_ptr()


@pytest.mark.parametrize("name", SHARED)
def test_every_dtype_round_trips(name):
    array = create_random_array(name, (3, 4))
    tensor = mw.view(array).torch()
    assert (tensor.dtype, tensor.data_ptr()) == (SHARED[name], mw.view(array).data_ptr)
    assert_same(mw.view(tensor.T), array.T)
    assert_same(mw.convert(array, SHARED[name]), array)


def test_packed_float4():
    pairs = torch.tensor([[0x21, 0xF3], [0x54, 0x76]], dtype=torch.uint8)
    tensor = mw.view(pairs.view(torch.float4_e2m1fn_x2))
    assert_same(tensor, np.uint8([[1, 2, 3, 15], [4, 5, 6, 7]]).view(TYPES["f4E2M1FN"]))
    assert torch.equal(tensor.torch().view(torch.uint8), pairs)


def test_lazy_negation_and_conjugation(ir):
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    for source in (conjugate, conjugate.imag):
        assert mw.view(mw.resource(source, "w")).numpy().tolist() == source.tolist()
        with pytest.raises(ValueError, match="lazy negation or conjugation"):
            mw.resource(source, "w", copy=False)


@pytest.mark.parametrize(
    ("create_tensor", "cause"),
    [
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: FakeTensorMode().from_tensor(torch.ones(2)), "fake"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "quantized"),
        (lambda: torch.nn.LazyLinear(2).weight, "not initialised"),
        (lambda: torch._to_functional_tensor(torch.ones(2)), "no data"),
        (lambda: torch._efficientzerotensor(2), "no data"),
    ],
)
def test_tensor_without_strided_data_is_rejected(ir, create_tensor, cause):
    with pytest.raises((ValueError, TypeError), match=f"'w'.*{cause}"):
        mw.resource(create_tensor(), "w")


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: t[99:], torch.conj, torch.Tensor.t])
@pytest.mark.parametrize("size", [8, 792])
def test_shrunk_storage_is_rejected(ir, wrap, size):
    source = wrap(torch.ones(100, dtype=torch.complex64))
    source.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=f"'w'.*shrunk to {size} bytes"):
        mw.resource(source, "w")


@pytest.mark.parametrize(
    "select",
    [
        lambda t: t,
        lambda t: t.permute(2, 0, 1),
        lambda t: t[1:2, ::2, 3:],
        lambda t: t[:1, :1].expand(4, 1, -1),
        lambda t: t.conj(),
        lambda t: t.conj().imag,
        lambda t: t.real > 0,
    ],
)
def test_chunked_download_preserves_values(monkeypatch, select):
    """The CPU stands in for the device, with a buffer that is not pinned."""
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory, **k: empty(*a, **k))
    monkeypatch.setattr(cuda, "_STAGING_BUFFER_BYTES", 24)
    source = select(torch.randn(3, 5, 7, dtype=torch.complex64, generator=torch.manual_seed(0)))
    copy = cuda.download(source)
    assert copy.is_contiguous()
    assert np.array_equal(copy.numpy(), source.numpy(force=True))


def test_lazy_device_tensors_are_not_tied(host):
    code = """
        import torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
        ones, zeros = torch.ones(2).to("lazy"), torch.zeros(2).to("lazy")
        state = {"a": ones, "b": zeros, "tied": ones.detach()}
        made = mw.resources(state, context=create_context(sys.argv[1]))
        assert [mw.view(each).numpy()[0] for each in made.values()] == [1, 0, 1]
        assert made["a"] == made["tied"]
    """
    run_python(code, host)


def assert_not_resizable(action):
    with pytest.raises(RuntimeError, match="not resizable"):
        action()


ACTIONS = {
    "resize_": lambda m: assert_not_resizable(lambda: m.weight.data.resize_(1 << 24)),
    "storage resize_": lambda m: assert_not_resizable(
        lambda: m.weight.untyped_storage().resize_(0)
    ),
    "set_": lambda m: m.weight.set_(torch.zeros(3)),
    "data": lambda m: setattr(m.weight, "data", torch.zeros(3)),
    "to": lambda m: m.to(torch.float16),
    "share_memory_": lambda m: m.share_memory(),
    "swap_tensors": lambda m: torch.utils.swap_tensors(m.weight, torch.nn.Parameter(torch.ones(1))),
}


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("wrap", [lambda t: t, to_dlpack, torch.Tensor.numpy])
def test_source_mutation_keeps_attribute_valid(first_ir, action, wrap):
    # Large enough that freeing it unmaps it.
    model = torch.nn.Linear(4096, 2304, bias=False).requires_grad_(False)
    expected = model.weight.clone().numpy()
    attribute = mw.resource(wrap(model.weight), "w", copy=False)
    ACTIONS[action](model)
    del model
    gc.collect()
    assert_same(mw.view(attribute), expected)


def test_optimizer_step_updates_attribute(ir):
    model = torch.nn.Linear(2, 1, bias=False)
    attribute = mw.resource(model.weight, "w")
    model(torch.ones(2)).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert mw.view(attribute).numpy().tolist() == model.weight.tolist()


def test_copying_and_saving_a_borrowed_tensor(ir, tmp_path):
    source = torch.arange(4.0)
    mw.resource(source, "w")
    torch.save(source, tmp_path / "w.pt")
    for other in (copy.deepcopy(source), torch.load(tmp_path / "w.pt")):
        assert other.tolist() == [0, 1, 2, 3]


def test_shared_memory_stays_shared(ir):
    source = torch.ones(4).share_memory_()
    attribute = mw.resource(source, "w", copy=False)
    assert source.is_shared()
    del source
    assert_same(mw.view(attribute), np.ones(4, np.float32))


def test_lazy_clone_keeps_view_valid(first_ir):
    source = torch.ones(10_000_000)
    clone = source._lazy_clone()
    attribute = mw.resource(source, "w")
    source += 1
    assert clone[-1] == 1
    del clone, source
    assert mw.view(attribute).numpy()[-1] == 2


def test_copy_leaves_its_source_resizable(ir):
    source = torch.ones(2)
    mw.dense(source), mw.resource(source, "w", dtype="bf16")
    assert source.resize_(1000).shape == (1000,)


def test_storage_is_released_with_the_context(bindings):
    owner = np.ones(4)
    reference, context = weakref.ref(owner), bindings.Context()
    mw.resource(torch.from_numpy(owner), "w", context=context)
    del owner
    assert reference() is not None
    del context
    assert reference() is None


def test_torch_export_copies_read_only_memory_by_default(ir):
    tensor = mw.view(mw.resource(bf16([1, 2]), "w"))
    assert tensor.torch().data_ptr() != tensor.data_ptr == tensor.torch(copy=False).data_ptr()
    assert mw.view(bf16([1, 2])[::-1]).torch().tolist() == [2, 1]
    with pytest.raises(TypeError, match="torch cannot hold"):
        mw.view(create_random_array("i4", (2,))).torch()


def test_exit_with_tensors_of_every_framework_in_every_host():
    code = """
        import jax, torch
        kept = [
            mw.view(mw.resource(array, "w", context=create_context(host))).torch(copy=False)
            for host in HOSTS
            for array in (torch.ones(2), jax.numpy.ones(2), torch.ones(2).__dlpack__())
        ]
        print(len(kept))
    """
    assert run_python(code) == "9\n"


@pytest.mark.parametrize(
    "to_numpy",
    [np.from_dlpack, lambda t: np.lib.stride_tricks.as_strided(t.numpy(), (1 << 20,), (4,))],
)
def test_torch_memory_behind_numpy_survives_share_memory(first_ir, to_numpy):
    tensor = torch.arange(1 << 20, dtype=torch.float32)
    attribute = mw.resource(to_numpy(tensor), "w")
    tensor.share_memory_()
    assert_same(mw.view(attribute), np.arange(1 << 20, dtype=np.float32))


def test_capsule_of_a_tensor_transposed_in_place_reads_as_in_torch():
    """A torch capsule points at its tensor's live sizes, so the exported shape is lost."""
    tensor = torch.arange(6.0).reshape(2, 3)
    actual, expected = to_dlpack(tensor), to_dlpack(tensor)
    viewed_before = mw.view(to_dlpack(tensor))
    tensor.t_()
    assert_same(mw.view(actual), torch.from_dlpack(expected).numpy())
    assert_same(viewed_before, np.arange(6, dtype=np.float32).reshape(2, 3))


def test_deferred_download_is_saved_in_chunks_and_in_order(tmp_path):
    """Only CUDA tensors take this path, but no step of it depends on the device."""
    tensor = torch.arange(3 * 1031 * 1033, dtype=torch.int32).reshape(1, 3, 1031, 1033).mT
    deferred = defer_download(tensor, "w")
    assert len(list(deferred.iterate_chunks())) > 1
    mw.save_checkpoint({"w": deferred}, tmp_path / "w.safetensors")
    assert_same(mw.open_checkpoint(tmp_path / "w.safetensors")["w"], tensor.numpy())
    assert_same(deferred.materialize(), tensor.numpy())
