"""The files of `torch.save`, read without torch and without running their code."""

from .archives import read_legacy_torch, read_torch

__all__ = ["read_legacy_torch", "read_torch"]
