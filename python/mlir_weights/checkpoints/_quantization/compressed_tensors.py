"""`quant_method` "compressed-tensors": integer and float codes, stored plainly or packed."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ... import _native
from ..._arrays.lazy import DeferredTensor, TensorSource, materialize
from ..._native import Tensor
from .matrix import (
    PER_CHANNEL,
    PER_TENSOR,
    BlockShape,
    ScaledTensor,
    Scaling,
    parse_block_shape,
    reinterpret_source,
    unpack_float4,
)
from .table import Config, SourceTable, is_float8

_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
_PART_SUFFIXES = ("_scale", "_zero_point", "_global_scale", "_shape")
_WORD_BITS = 32


def read_compressed_tensors(table: SourceTable, scheme: Config) -> None:
    groups = _parse_groups(scheme)
    for codes_name, codes in list(table.sources.items()):
        name = codes_name.removesuffix("_packed")
        if name.rpartition(".")[2] != "weight":
            continue
        parts = [name + suffix for suffix in _PART_SUFFIXES]
        if name != codes_name or codes._element == "i8" or is_float8(codes):
            table.replace_codes(codes_name, _read_weight(table, name, codes, groups), *parts)
    if scheme.get("kv_cache_scheme"):
        table.remove_cache_parameters()


def _get_object(config: Config, key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} must be an object, got {value!r:.80}")
    return value


def _parse_groups(scheme: Config) -> list[Config]:
    """The groups that quantize weights."""
    if _get_object(scheme, "transform_config"):
        raise ValueError("transform_config is not supported: the weights are stored rotated")
    if (sparsity := _get_object(scheme, "sparsity_config").get("format", "dense")) != "dense":
        raise ValueError(f"the sparsity format {sparsity!r:.80} is not supported")
    named_groups = _get_object(scheme, "config_groups")
    groups = [_get_object(named_groups, name) for name in named_groups]
    for config in (scheme, *groups):
        if (config.get("format") or "dense") not in _FORMATS:
            raise ValueError(
                f"the format {config['format']!r:.80} is not supported. "
                f"The supported formats are {', '.join(_FORMATS)}."
            )
    return [group for group in groups if _get_object(group, "weights")]


def _select_groups(groups: list[Config], module_name: str) -> list[Config]:
    """The groups that may apply: by name, else by pattern, else by a class name such as Linear."""
    by_name, by_pattern, by_class = [], [], []
    for group in groups:
        targets: Any = group.get("targets", [])
        try:
            for target in targets:
                if target == module_name:
                    by_name.append(group)
                elif target.startswith("re:") and re.match(target[3:], module_name):
                    by_pattern.append(group)
                elif target.isidentifier():
                    by_class.append(group)
        except (AttributeError, TypeError, re.error):
            raise ValueError(f"targets must list names or patterns, got {targets!r:.80}") from None
    return by_name or by_pattern or by_class


def _read_weight(
    table: SourceTable, name: str, codes: TensorSource, groups: list[Config]
) -> ScaledTensor:
    """A checkpoint does not record a module's class, so the tensors' shapes select the group."""
    if f"{name}_g_idx" in table.sources:
        raise ValueError(f"{name!r} has activation ordering (weight_g_idx), which is not supported")
    errors = []
    for group in _select_groups(groups, name.removesuffix(".weight")):
        try:
            return _create_weight(table, name, codes, group["weights"])
        except ValueError as error:
            errors.append(error)
    raise errors[0] if errors else ValueError(f"no entry of config_groups targets {name!r}")


def _get_block_shape(arguments: Config) -> BlockShape:
    match arguments.get("strategy"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "group" | "tensor_group":
            return parse_block_shape("(1, group_size)", (1, arguments.get("group_size")))
        case "block":
            return parse_block_shape("block_structure", arguments.get("block_structure"))
        case strategy:
            raise ValueError(f"the strategy {strategy!r:.80} is not supported")


def _create_weight(
    table: SourceTable, name: str, codes: TensorSource, arguments: Config
) -> ScaledTensor:
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    scales = table.get_required(name, f"{name}_scale")
    zero_points = table.sources.get(f"{name}_zero_point")
    if not arguments.get("symmetric", True):
        zero_points = table.get_required(name, f"{name}_zero_point")
    divisor = None
    if arguments.get("strategy") == "tensor_group":
        divisor = table.get_required(name, f"{name}_global_scale")
    offset = 0
    if kind == "int" and codes._element == "i32" and bits in (4, 8):
        # A packed field holds its value plus half of its range, and so does a packed zero point.
        codes = _unpack_codes(name, codes, table.get_required(name, f"{name}_shape"), int(bits))
        if zero_points is not None and zero_points._element == "i32":
            zero_points = _unpack_zero_points(name, zero_points, scales.shape, int(bits))
        else:
            offset = 2 ** (int(bits) - 1)
    elif kind == "float" and bits == 4:
        codes = unpack_float4(name, codes)
    elif not (codes._element == "i8" if kind == "int" else kind == "float" and is_float8(codes)):
        raise ValueError(
            f"{name!r} is stored as {codes._element} with type {kind!r:.80} and num_bits "
            f"{bits!r:.80}, which is not supported. Packed integers must have 4 or 8 bits."
        )
    scaling = Scaling(scales, zero_points, offset, divisor=divisor)
    return ScaledTensor(name, codes, scaling, [_get_block_shape(arguments)])


def _count_words(field_count: int, bits: int) -> int:
    return -(-field_count * bits // _WORD_BITS)


def _unpack_codes(name: str, words: TensorSource, stored: TensorSource, bits: int) -> TensorSource:
    """`stored` holds the logical shape; each row is padded to whole words."""
    is_shape = stored._element in ("i32", "i64") and stored.shape == (len(words.shape),)
    shape = tuple(materialize(stored).numpy().tolist()) if is_shape else ()
    if not shape or shape[-1] < 0 or (*shape[:-1], _count_words(shape[-1], bits)) != words.shape:
        raise ValueError(
            f"{name}_shape is {shape or stored!r}, which does not match {bits}-bit data "
            f"in words of shape {words.shape}"
        )
    return reinterpret_source(words, f"ui{bits}", shape)


def _unpack_zero_points(
    name: str, words: TensorSource, shape: tuple[int, ...], bits: int
) -> TensorSource:
    """Unlike codes, zero points are packed along the rows."""
    if len(shape) < 2 or (*shape[:-2], _count_words(shape[-2], bits), shape[-1]) != words.shape:
        raise ValueError(
            f"the packed zero point of {name!r} has shape {words.shape}, "
            f"which does not match {bits}-bit data for scales of shape {shape}"
        )
    fields = reinterpret_source(words, f"ui{bits}", (*words.shape, _WORD_BITS // bits))

    def load() -> Tensor:
        rows = materialize(fields).numpy().swapaxes(-1, -2)
        padded = rows.reshape(math.prod(shape[:-2]), -1, shape[-1])
        return _native.view(padded[:, : shape[-2]])

    return DeferredTensor(shape, fields._element, load)
