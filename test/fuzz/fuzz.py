"""`fuzz.py TARGET CORPUS [libFuzzer options]` seeds the corpus, and fuzzes a Python parser.

The target `bytecode` is only seeded: FuzzBytecode.cpp runs it.
"""

import argparse
import contextlib
import functools
import io
import json
import random
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris
import gguf
import numpy as np
import safetensors

with atheris.instrument_imports(include=["mlir_weights"]):
    import mlir_weights as mw
    from mlir_weights._arrays.lazy import materialize
    from mlir_weights._hosts.discovery import create_context
    from mlir_weights.checkpoints._gguf import read_gguf
    from mlir_weights.checkpoints._irpa import read_irpa
    from mlir_weights.checkpoints._open import read_index
    from mlir_weights.checkpoints._safetensors import read_safetensors
    from mlir_weights.checkpoints._torch import read_legacy_torch, read_torch
    from mlir_weights.modules._text import TextDocument, write_resources

ARRAYS = {"a": np.float32([[1, 2]]), "b c": np.int8([3]), "e": np.zeros(0)}
EDGE_VALUES = [None, True, -1, 0, 3, 0.5, 8.0, 2**31, 2**62, 2**64, 1e999, [], [[]], [1] * 70, {}]
EDGE_VALUES += ["", ".", "..", "/", "\0", "\ud800", "x" * 300, "F4", "BOOL", "__metadata__"]
# The records, other than the pickle, of the seed's ZIP archive.
torch_records = {}


@functools.cache
def get_context():
    return create_context("iree.compiler")


def get_blob_contents(document):
    return {
        key: (data.numpy().tobytes(), alignment)
        for key, (data, alignment) in document.blobs.items()
    }


def fuzz_header(data):
    """An accepted tensor lies inside the file, and agrees with the official reader."""
    # With the length given, mutations of the JSON get past the first check.
    text, _, rest = data.partition(b"\0")
    data = len(text).to_bytes(8, "little") + text + rest
    file = mw.view(data)
    try:
        tensors = read_safetensors("fuzz", file)
    except ValueError:
        return
    assert all(0 <= tensor.data_ptr - file.data_ptr <= len(data) for tensor in tensors.values())
    with contextlib.suppress(safetensors.SafetensorError):
        for name, expected in safetensors.deserialize(data):
            assert list(tensors[name].shape) == expected["shape"]
            assert expected["dtype"] == "F4" or tensors[name].numpy().tobytes() == expected["data"]


def fuzz_index(data):
    with contextlib.suppress(ValueError, FileNotFoundError):
        assert set(read_index(f"{directory}/index.json", mw.view(data))) <= set(ARRAYS)


def fuzz_text(data):
    """The text is rejected with a `ValueError`, or it renders and its blobs round-trip."""
    try:
        document = TextDocument(data)
    except ValueError:
        return
    document.render(document.create_table(), get_context())
    text = bytearray()
    write_resources(document.blobs, document.external_resources, text.extend)
    assert get_blob_contents(TextDocument(text)) == get_blob_contents(document)


def check_reader(read, data):
    """The file is rejected with a short `ValueError`, or each tensor can be read."""
    file, error_message = mw.view(data), ""
    try:
        sources = read("fuzz", file)
    except ValueError as error:
        sources, error_message = {}, str(error)
    assert len(error_message) < 500, error_message
    for source in sources.values():
        if source.nbytes < 1 << 20:
            tensor = materialize(source)
            assert mw.convert(tensor, tensor.dtype).shape == source.shape


def fuzz_irpa(data):
    check_reader(read_irpa, data)


def fuzz_gguf(data):
    check_reader(read_gguf, data)


def fuzz_torch(data):
    """A ZIP archive, a file from before torch 1.6, or a pickle to be given a valid archive."""
    if data.startswith(b"PK"):
        check_reader(read_torch, data)
    elif data.startswith(b"\x80\x02\x8a"):
        check_reader(read_legacy_torch, data)
    else:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, contents in {"archive/data.pkl": data, **torch_records}.items():
                archive.writestr(name, contents)
        check_reader(read_torch, file.getvalue())


def mutate_json(data, max_size, seed):
    """Half of the time, replace one value by another, which keeps JSON valid."""
    rng = random.Random(seed)
    values = list(re.finditer(rb'"[^"]*"|-?\d+|\[[^][]*\]|\{[^{}]*\}', data))
    if not values or rng.random() < 0.5:
        return atheris.Mutate(data, max_size)
    values += re.finditer(rb'"[^"]*"|-?\d+', data)
    old = rng.choice(values)
    new = rng.choice([rng.choice(values)[0], json.dumps(rng.choice(EDGE_VALUES)).encode()])
    return (data[: old.start()] + new + data[old.end() :])[:max_size]


def write_torch_seeds(corpus):
    import torch

    tensor = torch.arange(6.0).reshape(2, 3)
    state = torch.nn.Linear(1, 1).state_dict() | {
        "views": [tensor.T, torch.nn.Parameter(tensor[1]), tensor.to(torch.cfloat).conj()],
        "object": argparse.Namespace(array=np.ones(2), scalar=np.float64(1)),
        "float4": torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    torch.save(state, corpus / "legacy", _use_new_zipfile_serialization=False)
    for protocol in (2, 5):
        torch.save(state, file := io.BytesIO(), pickle_protocol=protocol)
        (corpus / f"zip{protocol}").write_bytes(file.getvalue())
        with zipfile.ZipFile(file) as archive:
            (corpus / f"pickle{protocol}").write_bytes(archive.read("archive/data.pkl"))
            torch_records.update({n: archive.read(n) for n in archive.namelist() if "/data/" in n})


def write_gguf_seed(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "b"])
    writer.add_tensor("a", ARRAYS["a"])
    writer.add_tensor("q", np.ones((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_seeds(target, corpus):
    path = corpus / "seed"
    if target == "header":
        data = (directory / "shard").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        path.write_bytes(data[8:end].strip() + b"\0" + data[end:])
    elif target == "index":
        path.write_text(json.dumps({"weight_map": dict.fromkeys(ARRAYS, "shard")}))
    elif target == "irpa":
        arrays = {"splat": np.broadcast_to(np.float16(1), 4), "i4": mw.convert(b"\1\2\3", "i4")}
        mw.save_checkpoint(arrays | ARRAYS, directory / "seed.irpa")
        path.write_bytes((directory / "seed.irpa").read_bytes()[:1280])  # Omits the padding.
    elif target == "gguf":
        write_gguf_seed(path)
    elif target == "torch":
        write_torch_seeds(corpus)
    else:
        module = mw.import_checkpoint(directory / "shard", context=get_context())
        mw.save(module, path.with_suffix(".mlirbc" if target == "bytecode" else ".mlir"))


with tempfile.TemporaryDirectory() as directory_name:
    directory, target, corpus = Path(directory_name), sys.argv.pop(1), Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    mw.save_checkpoint(ARRAYS, directory / "shard", metadata={"k": "v"})
    write_seeds(target, corpus)
    if target != "bytecode":
        options = {} if target in ("gguf", "torch") else {"custom_mutator": mutate_json}
        atheris.Setup(sys.argv, globals()[f"fuzz_{target}"], **options)
        atheris.Fuzz()
