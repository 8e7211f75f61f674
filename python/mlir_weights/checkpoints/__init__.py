"""Tensors in files: safetensors, IRPA, GGUF, torch and ONNX."""

from ._open import open_checkpoint
from ._save import save_checkpoint

__all__ = ["open_checkpoint", "save_checkpoint"]
