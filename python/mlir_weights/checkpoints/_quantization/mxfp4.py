"""`quant_method` "mxfp4": the experts of gpt-oss, as `NAME_blocks` and `NAME_scales`."""

from __future__ import annotations

from .matrix import ScaledTensor, Scaling, reinterpret_source
from .table import Config, SourceTable

_BLOCK_BYTES = 16
_BLOCK_ELEMENTS = 32


def read_mxfp4(table: SourceTable, scheme: Config) -> None:
    for blocks_name in [name for name in table.sources if name.endswith("_blocks")]:
        name, blocks = blocks_name.removesuffix("_blocks"), table.sources[blocks_name]
        if blocks._element != "ui8" or blocks.shape[3:] != (_BLOCK_BYTES,):
            raise ValueError(
                f"{blocks_name!r} must be ui8 of shape (experts, rows, blocks, {_BLOCK_BYTES}), "
                f"got {blocks!r}"
            )
        shape = (*blocks.shape[:2], blocks.shape[2] * _BLOCK_ELEMENTS)
        # transformers multiplies by the experts from the right, so it swaps their two axes.
        weight = ScaledTensor(
            name,
            reinterpret_source(blocks, "f4E2M1FN", shape),
            Scaling(table.get_required(name, f"{name}_scales")),
            [(1, _BLOCK_ELEMENTS)],
            transposed=True,
        )
        table.replace_codes(blocks_name, weight, f"{name}_scales")
