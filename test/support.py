"""The installed hosts, and shared functions that build and inspect modules."""

import gc
import importlib.util
import json
import re
import subprocess
import sys
import textwrap
import weakref
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

import mlir_weights as mw
from mlir_weights._hosts import discovery

ROOT = Path(__file__).parent.parent
# Each of the first three has its own environment. Any other environment must have the last three.
HOSTS = [
    host
    for host in ("mlir", "litert_converter.mlir", "coreai._compiler")
    if importlib.util.find_spec(host.partition(".")[0])
] or ["iree.compiler", "torch_mlir", "jaxlib.mlir"]
C_API_HOSTS = [host for host in HOSTS if host not in ("jaxlib.mlir", "coreai._compiler")]

BF16 = np.dtype(ml_dtypes.bfloat16)
TYPES = {
    name: np.dtype(getattr(ml_dtypes, numpy_name, numpy_name))
    for name, numpy_name in {
        "bf16": "bfloat16",
        **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "i1": "bool",
        **{f"i{bits}": f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
        **{f"ui{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
        "complex<f32>": "complex64",
        "complex<f64>": "complex128",
        **{
            f"f{bits}{layout}": f"float{bits}_{layout.lower()}"
            for bits, layouts in {
                8: "E4M3FN E5M2 E4M3FNUZ E5M2FNUZ E4M3B11FNUZ E4M3 E3M4 E8M0FNU",
                6: "E2M3FN E3M2FN",
                4: "E2M1FN",
            }.items()
            for layout in layouts.split()
        },
    }.items()
}


def get_bit_width(name):
    return int(re.search(r"\d+", name)[0]) * (2 if "complex" in name else 1)


def create_context(host):
    context = discovery.create_context(host)
    context.allow_unregistered_dialects = True
    return context


def has_type(ir, name):
    try:
        ir.Type.parse(name)
    except ir.MLIRError:
        return False
    return True


def bf16(values):
    return np.array(values, dtype=BF16)


def create_random_array(name, shape, seed=0):
    """Create an array whose bit patterns are uniformly distributed."""
    dtype = TYPES[name]
    data = np.random.default_rng(seed).integers(0, 256, (*shape, dtype.itemsize), dtype=np.uint8)
    return (data & (1 << min(get_bit_width(name), 8)) - 1).view(dtype).reshape(shape)


def get_address(array):
    return array.__array_interface__["data"][0]


def assert_same(actual, expected):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def create_attribute_module(ir, context=None, **attributes):
    """A module that has these attributes and nothing else."""
    module = ir.Module.create(ir.Location.unknown(context))
    for name, attribute in attributes.items():
        module.operation.attributes[f"test.{name}"] = attribute
    return module


def create_module(ir, arrays, context=None):
    attributes = mw.resources(arrays, context=context).values()
    return create_attribute_module(
        ir, context, **{f"w{i:06}": each for i, each in enumerate(attributes)}
    )


def get_printed_blobs(module):
    """The data of each blob, as MLIR's own printer gives it."""
    matches = re.findall(r'^ +(\S.*): "0x.{8}(\w*)"', module.operation.get_asm(), re.MULTILINE)
    return {key: bytes.fromhex(digits) for key, digits in matches}


def append_blobs(text, **arrays):
    blobs = ", ".join(f'{k}: "0x08000000{a.tobytes().hex()}"' for k, a in arrays.items())
    return f"{text}\n{{-# dialect_resources: {{ builtin: {{ {blobs} }} }} #-}}\n"


def parse_resource(ir, type_, array):
    text = f"module attributes {{test.w = dense_resource<w> : {type_}}} {{}}"
    return ir.Module.parse(append_blobs(text, w=array)).operation.attributes["test.w"]


def encode_safetensors(header, data=b"", *, pad_to=8, remainder=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * ((remainder - len(text)) % pad_to)
    return len(text).to_bytes(8, "little") + text + data


def create_header_entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


class LazyMapping(Mapping):
    """Creates an array on each access, and caches none."""

    def __init__(self, count, create_array):
        self.count, self.create_array = count, create_array

    def __getitem__(self, name):
        return self.create_array(int(name[1:]))

    def __iter__(self):
        return (f"w{i}" for i in range(self.count))

    def __len__(self):
        return self.count


class ReleaseCounter:
    """Counts the releases of the array that owns some data."""

    def __init__(self):
        self.releases = 0

    def create_array(self, values=(1, 2, 3, 4), dtype=BF16):
        owner = np.array(values, dtype=dtype)
        weakref.finalize(owner, self._release)
        return owner[...]

    def _release(self):
        self.releases += 1

    @property
    def count(self):
        gc.collect()
        return self.releases


def run_python(code, *args, **options):
    """Run a script in a new process, and require a clean exit."""
    prelude = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'test')!r})\n"
        "import numpy as np, mlir_weights as mw\nfrom support import *\n"
    )
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def read_status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
