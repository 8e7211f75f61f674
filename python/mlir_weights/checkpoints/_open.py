"""Opens a checkpoint: detects each file's format, and joins the shards of an index."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from .._arrays.lazy import TensorSource
from .._arrays.tensor_map import TensorMap
from .._gc import pause_gc
from .._io.reading import get_bytes, get_suffix, map_file, resolve_sibling_path
from .._native import Tensor
from .._types import DType, Overflow, StrPath
from ._directory import find_checkpoint
from ._gguf import GGUF_MAGIC, read_gguf
from ._irpa import IRPA_MAGIC, read_irpa
from ._json import convert_pairs, parse_json
from ._onnx import read_onnx
from ._quantization import convert_sources, dequantize_sources
from ._safetensors import read_safetensors

type _Reader = Callable[[str, Tensor], Mapping[str, TensorSource]]


def _read_torch(path: str, data: Tensor) -> Mapping[str, TensorSource]:
    from . import _torch  # Imported on first use, as it needs zipfile and pickletools.

    is_zip = get_bytes(data)[0] == ord("P")
    return (_torch.read_torch if is_zip else _torch.read_legacy_torch)(path, data)


# Each reader with a pattern for the start of its files. ONNX has no magic number, but starts with
# the field `ir_version`, and then the tag of another field of `ModelProto`.
_SIGNATURES: tuple[tuple[re.Pattern[bytes], _Reader], ...] = (
    (re.compile(rb"(?s).{4}\0{4}\{"), read_safetensors),
    (re.compile(GGUF_MAGIC), read_gguf),
    (re.compile(IRPA_MAGIC), read_irpa),
    (re.compile(rb"PK\x03\x04"), _read_torch),
    (re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]"), read_onnx),
    (re.compile(rb"\x80[\x02-\x05]|L119547037146038801333356L"), _read_torch),
)
# A file that matches no signature gets the error of the format that its suffix names.
_READERS_BY_SUFFIX: dict[str, _Reader] = {
    ".safetensors": read_safetensors,
    ".gguf": read_gguf,
    ".irpa": read_irpa,
    ".onnx": read_onnx,
}


class CheckpointMap(TensorMap):
    """The tensors stored at `path`. It is None if they are already dequantized."""

    def __init__(self, sources: Mapping[str, TensorSource], path: str | None) -> None:
        super().__init__(sources)
        self._path = path

    def dequantize(self) -> dict[str, TensorSource]:
        """The sources under their logical names, with each quantized weight as lazy f32."""
        if self._path is None:
            return dict(self.sources)
        return dequantize_sources(self.sources, _read_config(self._path), self._path)


def open_checkpoint(
    path: StrPath, *, dtype: DType | None = None, overflow: Overflow = "raise"
) -> Mapping[str, Tensor]:
    """Map a checkpoint, without reading its tensors' data.

    Args:
        path: A safetensors, IRPA, GGUF, torch or ONNX file, the `*.index.json` of shards, or a
            model's directory.
        dtype: The type to which floating-point tensors are converted, and quantized ones
            dequantized. Each is computed when it is accessed, and is not cached.
        overflow: What a value outside the range of `dtype` gives, as in `convert`.

    Returns:
        A read-only mapping from names to tensors, which keep their files mapped.

    Raises:
        ValueError: The checkpoint is corrupt, incomplete or of an unsupported format, or
            it cannot be dequantized to `dtype`.
        TypeError: `dtype` is unknown.
        OSError: A file is missing or cannot be mapped.
    """
    return open_tensors(path, dtype, overflow)


def open_tensors(
    path: StrPath, dtype: DType | None = None, overflow: Overflow = "raise"
) -> CheckpointMap:
    path = os.fspath(path)
    if os.path.isdir(path):
        path = find_checkpoint(path)
    return read_tensors(path, map_file(path), dtype, overflow)


@pause_gc()
def read_tensors(
    path: str, data: Tensor, dtype: DType | None = None, overflow: Overflow = "raise"
) -> CheckpointMap:
    """Read the checkpoint in `data`. `path` is used for errors and to find sibling files."""
    sources = read_index(path, data) if get_suffix(path) == ".json" else _read_file(path, data)
    if dtype is None:
        return CheckpointMap(sources, path)
    return CheckpointMap(convert_sources(sources, dtype, _read_config(path), path, overflow), None)


def _read_config(checkpoint_path: str) -> dict[str, Any] | None:
    """Parse the `config.json` beside a checkpoint. One that came from a pipe has none."""
    path = os.path.join(os.path.dirname(checkpoint_path), "config.json")
    if not os.path.isfile(checkpoint_path) or not os.path.isfile(path):
        return None
    config = parse_json(path, get_bytes(map_file(path)), dict)
    if not isinstance(config, dict):
        raise ValueError(f"{path} is invalid: expected a JSON object, got {config!r:.80}")
    return config


def _read_file(path: str, data: Tensor) -> Mapping[str, TensorSource]:
    start, suffix = bytes(get_bytes(data)[:32]), get_suffix(path)
    for signature, read in _SIGNATURES:
        if signature.match(start):
            return read(path, data)
    if suffix in _READERS_BY_SUFFIX:
        return _READERS_BY_SUFFIX[suffix](path, data)
    raise ValueError(
        f"{path} is not a safetensors, IRPA, GGUF, torch or ONNX file: it starts with {start[:9]!r}"
    )


def _read_weight_map(path: str, data: Tensor) -> dict[str, str]:
    pairs = convert_pairs(path, parse_json(path, get_bytes(data))).get("weight_map")
    if pairs is None:
        raise ValueError(f"{path} has no 'weight_map', so it is not the index of a checkpoint")
    weight_map = convert_pairs(path, pairs)
    for name, shard_name in weight_map.items():
        if not isinstance(shard_name, str):
            raise ValueError(f"{path} gives {shard_name!r:.80} as the file of {name!r:.200}")
    return weight_map


def read_index(path: str, data: Tensor) -> dict[str, TensorSource]:
    weight_map = _read_weight_map(path, data)
    shard_names = dict.fromkeys(weight_map.values())
    paths = {shard_name: resolve_sibling_path(path, shard_name) for shard_name in shard_names}
    shards = {each: _read_file(each, map_file(each)) for each in dict.fromkeys(paths.values())}
    sources = {}
    for name, shard_name in weight_map.items():
        if name not in (shard := shards[paths[shard_name]]):
            raise ValueError(f"{path} puts {name!r:.200} in {shard_name!r}, which does not hold it")
        sources[name] = shard[name]
    # As in transformers, a shard's tensors count even if the index omits them.
    for shard_path, shard in shards.items():
        for name in [name for name in shard if name not in weight_map]:
            if name in sources:
                raise ValueError(f"{shard_path} has a duplicate name: {name!r:.200}")
            sources[name] = shard[name]
    return sources
