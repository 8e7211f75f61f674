"""The subcommands that write a file. The docstrings are their help."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from .. import transforms
from .._arrays.lazy import TensorSource
from .._arrays.sources import get_sources
from .._ir.index import defer_data
from .._types import Rename
from ..checkpoints._save import write_checkpoint
from ..modules import externalize_weights, prepare_parameters
from ..modules._globals import declare_globals
from ._files import (
    check_streams,
    create_context,
    get_destination,
    read_checkpoint,
    read_module,
    write_output,
)
from ._terminal import set_progress_total


def create_rename(arguments: Namespace) -> Rename | None:
    """Apply each `--rename PATTERN=REPLACEMENT` in turn."""
    rules: list[tuple[re.Pattern[str], str]] = arguments.rename

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = pattern.sub(replacement, name)
        return name

    return rename if rules else None


def _write_sources(sources: Mapping[str, TensorSource], arguments: Namespace) -> None:
    set_progress_total(sum(source.nbytes for source in sources.values()))
    write_checkpoint(sources, get_destination(arguments.output))


@defer_data()
def run_import(arguments: Namespace) -> None:
    """write a checkpoint as a module of globals"""
    checkpoint = read_checkpoint(arguments.checkpoint, arguments.dtype, arguments.overflow)
    write_output(declare_globals(checkpoint.sources, create_context(arguments)), arguments)


def run_convert(arguments: Namespace) -> None:
    """write a checkpoint as safetensors or IRPA"""
    checkpoint = read_checkpoint(arguments.checkpoint, arguments.dtype, arguments.overflow)
    _write_sources(checkpoint.sources, arguments)


def run_split(arguments: Namespace) -> None:
    """write a module's IR and its weights as two files"""
    check_streams("output", arguments.output, arguments.weights)
    module = read_module(arguments)
    transforms.outline(module)
    write_output(module, arguments)


@defer_data()
def run_attach(arguments: Namespace) -> None:
    """give a module the weights of a checkpoint"""
    check_streams("input", arguments.module, arguments.checkpoint)
    checkpoint = read_checkpoint(arguments.checkpoint)
    write_output(
        read_module(arguments, checkpoint, create_rename(arguments), arguments.convert), arguments
    )


@defer_data()
def run_opt(arguments: Namespace) -> None:
    """run transforms on a module's weights, in the order given"""
    module = read_module(arguments)
    for name, *values in arguments.steps or ():
        options: dict[str, Any] = {}
        if name in ("cast", "apply_mixed_precision"):
            options["exclude"] = arguments.exclude
        getattr(transforms, name)(module, *values, **options)
    write_output(module, arguments)


def run_externalize(arguments: Namespace) -> None:
    """turn a module's weights into IREE parameters or function arguments"""
    check_streams("output", arguments.output, arguments.weights)
    module = read_module(arguments)
    sources = get_sources(externalize_weights(module, to=arguments.to, scope=arguments.scope))
    if sources and arguments.weights is None and _is_same_file(arguments.module, arguments.output):
        raise ValueError(
            f"replacing {arguments.output} would lose its weights. Pass --weights, or another -o."
        )
    write_output(module, arguments, sources if arguments.weights else None)


def _is_same_file(first: str, second: str) -> bool:
    return "-" not in (first, second) and os.path.exists(second) and os.path.samefile(first, second)


def run_parameters(arguments: Namespace) -> None:
    """write what an externalized module needs, from its model's checkpoint"""
    check_streams("input", arguments.module, arguments.checkpoint)
    module, checkpoint = read_module(arguments), read_checkpoint(arguments.checkpoint)
    parameters = prepare_parameters(
        module, checkpoint, rename=create_rename(arguments), convert=arguments.convert
    )
    _write_sources(get_sources(parameters), arguments)
