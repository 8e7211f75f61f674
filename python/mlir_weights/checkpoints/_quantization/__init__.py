"""Turns the tensors of a quantized checkpoint into lazy weights under their logical names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ... import _native
from ..._arrays.lazy import ConvertedTensor, TensorSource
from ..._arrays.quantization import BlockTensor, DequantizedTensor, dequantize_blocks
from .compressed_tensors import read_compressed_tensors
from .fp8 import read_fp8
from .modelopt import read_modelopt
from .mxfp4 import read_mxfp4
from .table import Config, SourceTable, is_wide_float

_SCHEME_READERS: dict[str, Callable[[SourceTable, Config], None]] = {
    "compressed-tensors": read_compressed_tensors,
    "fbgemm_fp8": read_fp8,
    "fp8": read_fp8,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
    "mxfp8": read_fp8,
}
# The names of scales, in the supported schemes and others, with the names of their codes.
_SCALE_PATTERNS = [
    (re.compile(pattern), codes)
    for pattern, codes in {
        r"(.*)_scale(?:_inv)?": ("", "_packed", "_qdata"),
        r"(.*)_scales": ("_blocks",),
        r"(.*\.)(?:scales?|scale_weight|qscale_weight|SCB)": ("weight", "qweight"),
        r"(.*)\.absmax": ("",),
    }.items()
]


def dequantize_sources(
    sources: Mapping[str, TensorSource], config: Config | None, path: str
) -> dict[str, TensorSource]:
    """Replace each quantized weight by a lazy f32 `DequantizedTensor`, and drop its scales.

    Args:
        sources: The tensors of a checkpoint.
        config: The parsed `config.json` of the checkpoint, if it has one.
        path: The checkpoint's path, for error messages.

    Returns:
        The tensors in their original order. Those that are not quantized are unchanged.

    Raises:
        ValueError: The scheme is unknown, or a scale is missing, misshapen or unconfigured.
    """
    table = SourceTable({name: dequantize_blocks(each, name) for name, each in sources.items()})
    # GGUF describes itself; a config.json beside it belongs to another checkpoint.
    is_gguf = any(isinstance(source, BlockTensor) for source in table.sources.values())
    try:
        scheme = None if is_gguf else _find_scheme(config)
        if scheme is not None:
            _get_reader(scheme)(table, scheme)
        _check_no_scales_remain(table.sources, scheme)
        return table.collect_sources()
    except ValueError as error:
        raise ValueError(f"cannot dequantize {path}: {error}") from None


def convert_sources(
    sources: Mapping[str, TensorSource],
    dtype: object,
    config: Config | None,
    path: str,
    overflow: str = "raise",
) -> dict[str, TensorSource]:
    """As `dequantize_sources`, with each quantized or float tensor lazily converted to `dtype`.

    Raises:
        TypeError: `dtype` is unknown.
        ValueError: `dtype` is not a float type, `overflow` is invalid, or dequantization fails.
    """
    element, _, _, is_float = _native.get_element_type(dtype)
    if not is_float:
        raise ValueError(f"dtype= must be a floating-point type, got {element}")
    _native.convert(b"", element, overflow)  # Validates `overflow` before any data is read.
    converted = dequantize_sources(sources, config, path)
    for name, source in converted.items():
        if isinstance(source, DequantizedTensor):
            converted[name] = source.with_element(element, overflow)
        elif source._element != element and _native.get_element_type(source._element)[3]:
            converted[name] = ConvertedTensor(source, element, overflow, name)
    return converted


def _find_scheme(config: Config | None) -> Config | None:
    if not isinstance(config, Mapping):
        return None
    scheme: Any = config.get("quantization_config") or config.get("compression_config")
    if not scheme:
        return _find_scheme(config.get("text_config"))
    if not isinstance(scheme, Mapping):
        raise ValueError(f"quantization_config must be an object, got {scheme!r:.80}")
    return scheme


def _get_reader(scheme: Config) -> Callable[[SourceTable, Config], None]:
    method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
    if reader := _SCHEME_READERS.get(str(method).replace("compressed_", "compressed-")):
        return reader
    raise ValueError(
        f"quant_method {method!r:.80} is not supported. The supported methods are "
        f"{', '.join(_SCHEME_READERS)}. Omit dtype= to read the stored tensors."
    )


def _check_no_scales_remain(sources: Mapping[str, TensorSource], scheme: Config | None) -> None:
    """Codes that still have a scale must not be returned as if they were the weight."""
    for name in sources:
        for pattern, suffixes in _SCALE_PATTERNS:
            match = pattern.fullmatch(name)
            for codes in (match[1] + suffix for suffix in suffixes) if match else ():
                if codes in sources and not is_wide_float(sources[codes]):
                    cause = (
                        "there is no quantization_config. Put the model's config.json beside it"
                        if scheme is None
                        else "quantization_config does not describe it. Check config.json"
                    )
                    raise ValueError(
                        f"{codes!r} has the scale {name!r}, but {cause}, "
                        "or omit dtype= to read the stored tensors."
                    )
