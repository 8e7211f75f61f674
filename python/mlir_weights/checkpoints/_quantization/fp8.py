"""`quant_method` "fp8": float8 codes times a scale for each tensor, channel or block."""

from __future__ import annotations

from .matrix import PER_CHANNEL, PER_TENSOR, ScaledTensor, Scaling, parse_block_shape, unpack_float4
from .table import Config, SourceTable, get_prefix, is_float8


def read_fp8(table: SourceTable, scheme: Config) -> None:
    if (block_size := scheme.get("weight_block_size")) is not None:
        block_shapes = [parse_block_shape("weight_block_size", block_size)]
    elif scheme["quant_method"] == "mxfp8":
        block_shapes = [(1, 32)]
    else:
        block_shapes = [PER_TENSOR, PER_CHANNEL]
    for name, codes in list(table.sources.items()):
        prefix = get_prefix(name)
        # Despite its name, `scale_inv` is multiplied.
        candidates = (f"{name}_scale_inv", f"{name}_scale", f"{prefix}scale")
        # Some mixture-of-experts models store their experts as MXFP4, in signed bytes.
        is_float4 = codes._element in ("i8", "f4E2M1FN") and name.endswith("weight")
        if name not in table.sources or not (is_float4 or is_float8(codes)):
            continue
        scale_name = table.find_required(name, *candidates)
        weight = ScaledTensor(
            name,
            unpack_float4(name, codes) if is_float4 else codes,
            Scaling(table.sources[scale_name]),
            [(1, 32)] if is_float4 else block_shapes,
        )
        table.replace_codes(name, weight, scale_name)
