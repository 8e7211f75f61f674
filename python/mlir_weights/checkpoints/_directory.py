"""Chooses the checkpoint in a model's directory."""

from __future__ import annotations

import errno
import os

from ._gguf import GGUF_SHARD_NAME

_INDEX_SUFFIX = ".index.json"
# In order of preference. Other `.bin` files hold optimizer or trainer state.
_SUFFIXES = (
    f".safetensors{_INDEX_SUFFIX}",
    ".safetensors",
    f".bin{_INDEX_SUFFIX}",
    "model.bin",
    ".gguf",
    ".onnx",
    ".pt",
    ".pth",
    ".irpa",
    # Found only so that the error names their format.
    ".distcp",
    ".pt2",
)


def _get_first_shard_name(name: str) -> str:
    """A split GGUF model counts as one checkpoint."""
    match = GGUF_SHARD_NAME.fullmatch(name)
    return f"{match[1]}00001{match[2]}" if match else name


def find_checkpoint(directory: str) -> str:
    names = sorted(name for name in os.listdir(directory) if not name.startswith("."))
    for suffix in _SUFFIXES:
        candidates = [name for name in names if name.lower().endswith(suffix)]
        candidates = [name for name in candidates if name.lower() == f"model{suffix}"] or candidates
        if not candidates:
            continue
        name = candidates[0]
        is_ambiguous = len(set(map(_get_first_shard_name, candidates))) > 1
        is_shard = "-of-0" in name and not GGUF_SHARD_NAME.fullmatch(name)
        if (is_ambiguous or is_shard) and suffix != ".distcp":
            raise ValueError(
                f"{directory} has several checkpoints, or shards with no index "
                f"({', '.join(map(repr, candidates[:3]))}). Name the file or the index to open."
            )
        # As in transformers, an unsharded file takes precedence over its index.
        if suffix.endswith(_INDEX_SUFFIX) and name[: -len(_INDEX_SUFFIX)] in names:
            name = name[: -len(_INDEX_SUFFIX)]
        return os.path.join(directory, name)
    raise FileNotFoundError(errno.ENOENT, "the directory holds no checkpoint", directory)
