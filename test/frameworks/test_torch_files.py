"""The files of `torch.save`, against torch's own reader."""

import argparse
import collections
import copyreg
import io
import os
import threading
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint

import mlir_weights as mw
from checkpoint_support import linux_only
from support import assert_same, bf16, get_printed_blobs, run_python

DTYPES = """bfloat16 float16 float32 float64 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
complex64 complex128 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2""".split()  # noqa: SIM905
Pair = collections.namedtuple("Pair", "first second")


class SlottedObject:
    __slots__ = ("weight",)


class RemovesFileWhenLoaded:
    def __init__(self, path, tensor):
        self.path, self.tensor = path, tensor

    def __reduce__(self):
        return os.remove, (self.path,), {"tensor": self.tensor}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture(params=["zip", "deflate", "legacy"])
def save(request, path):
    """Saves to `path` in each container format, and returns the path."""

    def save_object(value, **options):
        is_zip = request.param != "legacy"
        torch.save(value, path, _use_new_zipfile_serialization=is_zip, **options)
        if request.param == "deflate":
            source = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
                for name in source.namelist():
                    target.writestr(name, source.read(name))
        return path

    return save_object


def assert_checkpoint_equal(path, tensors):
    opened = mw.open_checkpoint(path)
    assert list(opened) == list(tensors)
    for name, tensor in tensors.items():
        assert_same(opened[name], mw.view(tensor.detach().contiguous()).numpy())


@pytest.mark.parametrize("protocol", [2, 5])
def test_every_dtype(save, protocol):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name in DTYPES:
        data = torch.randint(2 if name == "bool" else 256, (4, 48), generator=generator)
        tensors[name] = data.to(torch.uint8).view(getattr(torch, name))[1::2]
    opened = mw.open_checkpoint(save(tensors, pickle_protocol=protocol))
    assert list(opened) == DTYPES
    for name, tensor in tensors.items():
        assert_same(opened[name], mw.view(tensor).numpy())


def test_views_keep_their_strides_and_share_memory(save):
    base = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
    views = {"w": base, "view": base[1:, ::2].T, "scalar": base[2, 3], "empty": base[3:]}
    views["broadcast"] = base[0].expand(2, 4)
    path = save({"model": views, "step": 3})
    assert_checkpoint_equal(path, {f"model.{name}": view for name, view in views.items()})
    opened = mw.open_checkpoint(path)
    assert opened["model.view"].data_ptr == opened["model.w"].data_ptr + 8
    assert opened["model.w"].readonly


def test_conjugated_and_negated_views(save):
    values = torch.tensor([1 + 2j, 3 - 4j])
    opened = mw.open_checkpoint(save({"conjugated": values.conj(), "negated": values._neg_view()}))
    assert_same(opened["conjugated"], np.complex64([1 - 2j, 3 + 4j]))
    assert_same(opened["negated"], np.complex64([-1 - 2j, -3 + 4j]))


@pytest.mark.parametrize("name", ["m.pt", "m.PTH", "pytorch_model.bin"])
def test_single_tensor_is_named_after_its_file(tmp_path, name):
    torch.save(torch.nn.Parameter(torch.ones(2)), tmp_path / name)
    assert_checkpoint_equal(tmp_path, {name.partition(".")[0]: torch.ones(2)})


def test_tied_and_cyclic_entries(ir, path):
    state = {"w": torch.ones(2)}
    saved = {"model": state, "ema": state}
    saved["itself"] = saved
    torch.save(saved, path)
    assert list(mw.open_checkpoint(path)) == ["model.w", "ema.w"]
    module = mw.import_checkpoint(path)
    mw.attach(module, {"ema.w": torch.zeros(2)})
    assert list(get_printed_blobs(module).values()) == [bytes(8)]


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_in_unknown_objects_are_found(save, protocol):
    tensors = [torch.full((2,), float(index)) for index in range(6)]
    slotted, array = SlottedObject(), np.arange(6, dtype=">i2").reshape(2, 3).T
    slotted.weight = tensors[2]
    saved = {
        "loss": np.float64(0.5),
        "arguments": argparse.Namespace(rate=0.1, mean=tensors[0]),
        "pair": Pair(1, tensors[1]),
        "slotted": slotted,
        "keys": collections.defaultdict(list, {7: [tensors[3]], (1, "a"): tensors[4]}),
        "deque": collections.deque([tensors[5]]),
        "array": array,
    }
    names = ["arguments.mean", "pair.1", "slotted.weight", "keys.7.0", "keys.(1, 'a')", "deque.0"]
    expected = dict(zip(names, tensors, strict=True))
    expected["array"] = torch.from_numpy(array.astype(np.int16))
    opened = mw.open_checkpoint(save(saved, pickle_protocol=protocol))
    assert list(opened) == list(expected)
    for name, tensor in expected.items():
        assert opened[name].numpy().tolist() == tensor.tolist()


def test_pickled_code_does_not_run(save, tmp_path):
    (sentinel := tmp_path / "sentinel").touch()
    path = save({"object": RemovesFileWhenLoaded(str(sentinel), torch.ones(2))})
    assert_checkpoint_equal(path, {"object.tensor": torch.ones(2)})
    assert sentinel.exists()


def test_whole_module_has_the_names_of_its_state_dict(save):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    assert_checkpoint_equal(save(model), model.state_dict())


def test_densely_linked_objects_without_tensors_are_skipped(path):
    nodes = [argparse.Namespace() for _ in range(30)]
    for node in nodes:
        node.neighbors = nodes[:]
    torch.save({"config": nodes, "w": torch.ones(1)}, path)
    assert_checkpoint_equal(path, {"w": torch.ones(1)})


@pytest.mark.parametrize("scheme", ["int8", "int4", "float8"])
def test_torchao_state_dict_opens_as_inner_tensors(path, scheme):
    from torchao import quantization

    config = {
        "int8": quantization.Int8WeightOnlyConfig(),
        "int4": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
        "float8": quantization.Float8WeightOnlyConfig(),
    }[scheme]
    model = torch.nn.Linear(64, 32, dtype=torch.bfloat16)
    quantization.quantize_(model, config)
    torch.save(model.state_dict(), path)
    inner_names = model.weight.__tensor_flatten__()[0]
    assert {"qdata", "scale"} <= set(inner_names)
    expected = {f"weight.{name}": getattr(model.weight, name) for name in inner_names}
    assert_checkpoint_equal(path, expected | {"bias": model.bias})


def test_torch_is_not_imported(path):
    torch.save({"w": torch.ones(2)}, path)
    code = 'print(mw.open_checkpoint(sys.argv[1])["w"].numpy(), "torch" in sys.modules)'
    assert run_python(code, path) == "[1. 1.] False\n"


def test_named_pipe_is_read_once(save, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    contents = save({"w": torch.ones(2)}).read_bytes()
    threading.Thread(target=pipe.write_bytes, args=[contents], daemon=True).start()
    assert_checkpoint_equal(pipe, {"w": torch.ones(2)})


@linux_only
def test_torch_save_over_a_mapped_file(ir, path):
    torch.save({"w": torch.ones(10_000, dtype=torch.bfloat16)}, path)
    module = mw.import_checkpoint(path)
    torch.save({"w": torch.zeros(1)}, path)
    assert list(get_printed_blobs(module).values()) == [bf16([1] * 10_000).tobytes()]


def test_file_truncated_anywhere_is_rejected(save):
    path = save({"a": torch.ones(3), "b": torch.ones(20)})
    contents = path.read_bytes()
    for size in range(16, len(contents), 7):
        path.write_bytes(contents[:size])
        with pytest.raises(ValueError, match=r"model\.pt: it is truncated"):
            mw.open_checkpoint(path)


@pytest.mark.parametrize(
    ("create_tensor", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), "'bad'.*meta device"),
        (lambda: torch.eye(2).to_sparse(), "'bad'.*to_dense"),
    ],
)
def test_unsupported_tensor_rejects_the_file(path, create_tensor, cause):
    torch.save({"good": torch.ones(1), "bad": create_tensor()}, path)
    with pytest.raises(ValueError, match=cause):
        mw.open_checkpoint(path)


def test_view_beyond_its_storage_is_rejected(path, monkeypatch):
    def reduce_with_huge_stride(tensor):
        function, (storage, *_, requires_grad, hooks) = tensor.__reduce_ex__(2)
        return function, (storage, 0, (1 << 20,), (1 << 44,), requires_grad, hooks)

    monkeypatch.setitem(copyreg.dispatch_table, torch.Tensor, reduce_with_huge_stride)
    torch.save({"w": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="'w': it ends at byte .* of a storage of 8"):
        mw.open_checkpoint(path)


def test_exported_program_is_named(tmp_path):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(ValueError, match=r"exported program \(\.pt2\).*torch\.export\.load"):
        mw.open_checkpoint(tmp_path / "model.pt2")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_is_named(tmp_path):
    state = {name: torch.ones(2) for name in "abc"}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path / "model")
    [part] = (tmp_path / "model").glob("*.distcp")
    (tmp_path / "renamed").write_bytes(part.read_bytes())
    for path in (part, part.parent, tmp_path / "renamed"):
        with pytest.raises(ValueError, match="distributed checkpoint.*dcp_to_torch"):
            mw.open_checkpoint(path)
