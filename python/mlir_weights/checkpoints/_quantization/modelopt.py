"""`quant_method` "modelopt": NVFP4, and FP8 with a scale for each tensor or channel."""

from __future__ import annotations

from .matrix import PER_CHANNEL, PER_TENSOR, ScaledTensor, Scaling, unpack_float4
from .table import Config, SourceTable, is_float8

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_NVFP4_BLOCK = (1, 16)


def read_modelopt(table: SourceTable, scheme: Config) -> None:
    algorithm = scheme.get("quant_algo")
    if str(algorithm).upper() not in _ALGORITHMS:
        raise ValueError(
            f"quant_algo {algorithm!r:.80} is not supported. The supported algorithms are "
            f"{', '.join(_ALGORITHMS)}. Omit dtype= to read the stored tensors."
        )
    for name, codes in list(table.sources.items()):
        if not name.endswith("weight") or not (codes._element == "ui8" or is_float8(codes)):
            continue
        scales = table.get_required(name, f"{name}_scale")
        if is_float8(codes):
            weight = ScaledTensor(name, codes, Scaling(scales), [PER_TENSOR, PER_CHANNEL])
        else:
            scaling = Scaling(scales, multiplier=table.get_required(name, f"{name}_scale_2"))
            weight = ScaledTensor(name, unpack_float4(name, codes), scaling, [_NVFP4_BLOCK])
        table.replace_codes(name, weight, f"{name}_scale", f"{name}_scale_2")
    if scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo"):
        table.remove_cache_parameters()
