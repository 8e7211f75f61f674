"""The tensors of a checkpoint, from which a scheme takes the parts of each weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import _native
from ..._arrays.lazy import TensorSource
from ..._arrays.quantization import DequantizedTensor

type Config = Mapping[str, Any]

_ACTIVATION_PARAMETERS = (
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
)
_CACHE_PARAMETERS = (".k_scale", ".v_scale", ".q_scale", ".k_zero_point", ".v_zero_point")


def is_wide_float(source: TensorSource) -> bool:
    """Whether `source` has a type that holds values, never quantized codes."""
    _, _, bits, is_float = _native.get_element_type(source._element)
    return is_float and bits >= 16


def is_float8(source: TensorSource) -> bool:
    """E8M0 is excluded: it holds scales."""
    return source._element.startswith("f8") and source._element != "f8E8M0FNU"


def get_prefix(name: str) -> str:
    """The prefix of the names of a weight's parameters: `a.` for `a.weight`, `a.w_` for `a.w`."""
    return name.removesuffix("weight") if name.rpartition(".")[2] == "weight" else f"{name}_"


class SourceTable:
    """`sources` holds the tensors that no weight has taken yet."""

    def __init__(self, sources: dict[str, TensorSource]) -> None:
        self.sources = sources
        self._order = list(sources)
        self._weights: dict[str, DequantizedTensor] = {}

    def get_required(self, weight_name: str, *candidates: str) -> TensorSource:
        """The first of `candidates` that exists."""
        return self.sources[self.find_required(weight_name, *candidates)]

    def find_required(self, weight_name: str, *candidates: str) -> str:
        for name in candidates:
            if name in self.sources:
                return name
        raise ValueError(
            f"{weight_name!r} is quantized, but {candidates[0]!r} is missing. "
            "Open the complete checkpoint, with all of its shards."
        )

    def replace_codes(self, codes_name: str, weight: DequantizedTensor, *part_names: str) -> None:
        """Put `weight` at the position of its codes, and remove its other parts if present."""
        if weight.name != codes_name and weight.name in self.sources:
            raise ValueError(f"it has both {weight.name!r} and {codes_name!r}. Remove one.")
        self._weights[codes_name] = weight
        prefix = get_prefix(weight.name)
        for name in (codes_name, *part_names, *(prefix + each for each in _ACTIVATION_PARAMETERS)):
            self.sources.pop(name, None)

    def remove_cache_parameters(self) -> None:
        """Remove the scales of a quantized KV cache."""
        for name in [name for name in self.sources if name.endswith(_CACHE_PARAMETERS)]:
            del self.sources[name]

    def collect_sources(self) -> dict[str, TensorSource]:
        collected: dict[str, TensorSource] = {}
        for name in self._order:
            if name in self._weights:
                collected[self._weights[name].name] = self._weights[name]
            elif name in self.sources:
                collected[name] = self.sources[name]
        return collected
