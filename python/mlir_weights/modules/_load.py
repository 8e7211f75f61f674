"""Builds a module from a file, or from a module of another context."""

from __future__ import annotations

import os
from typing import Any

from .. import _native
from .._gc import pause_gc
from .._io.reading import get_bytes, get_suffix, map_file
from .._ir.metadata import Metadata
from .._ir.rewriter import Rewriter
from .._native import Tensor
from .._types import Checkpoint, Context, Module, Rename, StrPath
from ._attach import stage_weights
from ._bytecode import BYTECODE_MAGIC, BytecodeDocument
from ._matching import Matcher
from ._parsing import ParseError, parse_document
from ._save import MODULE_SUFFIXES, BlobCollector
from ._text import TextDocument, print_document


def is_module_file(path: str, data: Tensor) -> bool:
    """Every checkpoint format has a control character near its start; MLIR's text has none."""
    start, suffix = bytes(get_bytes(data)[:64]), get_suffix(path)
    if start.startswith(BYTECODE_MAGIC) or suffix in MODULE_SUFFIXES:
        return True
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in start)
    return is_text and suffix not in (".json", ".safetensors", ".onnx")


class ModuleFile:
    """A scanned file. Only the blobs of bytecode keep it mapped once it is parsed."""

    def __init__(self, path: str, data: Tensor) -> None:
        self._path, content = path, get_bytes(data)
        self._document: BytecodeDocument | TextDocument
        try:
            if not content:
                raise ValueError("it is empty")
            if content[: len(BYTECODE_MAGIC)] == BYTECODE_MAGIC:
                self._document = BytecodeDocument()
                self._table = self._document.scan_file(data)
            else:
                self._document = TextDocument(content)
                self._table = self._document.create_table()
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from None

    @pause_gc()
    def parse(
        self,
        context: Any,
        weights: Checkpoint | None = None,
        rename: Rename | None = None,
        convert: bool = False,
    ) -> Any:
        try:
            module, rewriter = parse_document(self._document, self._table, context)
        except ParseError as error:
            is_bytecode = isinstance(self._document, BytecodeDocument)
            remedy = (
                ". If a newer MLIR wrote it, export it as text with that version."
                if is_bytecode
                else ""
            )
            raise ValueError(f"cannot parse {self._path}: {error}{remedy}") from None
        if weights is None:
            rewriter.commit()
            return module

        def list_required() -> list[str]:
            """The weights that are only declared, or if there are none, those of the model."""
            names = rewriter.names
            declared = [name for weight, name in enumerate(names) if not rewriter.has_data(weight)]
            return declared or [n for n in names if rewriter.get_record(n).origin == "checkpoint"]

        matcher = Matcher(rewriter, weights, convert)
        matcher.choose_rename(rename, list_required, allows_subset=True)
        stage_weights(rewriter, matcher, lambda weight: not rewriter.has_data(weight))
        rewriter.commit()
        matcher.tensors.consume_donations()
        return module


def load(
    path: StrPath,
    *,
    weights: Checkpoint | None = None,
    context: Context | None = None,
    rename: Rename | None = None,
    convert: bool = False,
) -> Any:
    """Read a module from bytecode, whose blobs stay mapped, or from text.

    Args:
        path: The file.
        weights: As `tensors` of `attach`. It must have each weight that the file only declares,
            and it replaces any other that it names.
        context: The context. The default is the current one.
        rename: As for `attach`.
        convert: As for `attach`.

    Returns:
        The host's `Module`.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file is corrupt or does not parse, or `weights` has an incompatible type.
    """
    context = _native.choose_context(context)
    path = os.fspath(path)
    return ModuleFile(path, map_file(path)).parse(context, weights, rename, convert)


@pause_gc()
def transfer(module: Module, context: Context | None) -> Any:
    """Rebuild a module in another context, on the same weights' memory.

    Args:
        module: A module or any operation.
        context: The new context, which may be another host's. None is the current one.

    Returns:
        The new context's `Module`.

    Raises:
        ValueError: `context` lacks one of the module's dialects.
    """
    context = _native.choose_context(context)
    source = Rewriter(module)
    collector = BlobCollector(source)
    document: BytecodeDocument | TextDocument
    try:
        externals = source.metadata.external_resources
        source.write_metadata(source.root, Metadata(source.records, {}, externals))
        # Text passes between versions of MLIR, and spares a host that would copy each blob.
        if _native.get_bindings(context) is source.ir and isinstance(source.root, int):
            document = BytecodeDocument()
            keys = document.scan_operation(source.op)
        else:
            document = print_document(source.op)
            keys = document.keys
    finally:
        source.roll_back()
    table = _native.BlobTable()
    for name, blob in map(collector.get_entry, keys):
        table.append(_native.encode_name(name, None), blob)
    try:
        result, rewriter = parse_document(document, table, context)
    except ParseError as error:
        raise ValueError(
            f"the new context cannot hold the module: {error}. "
            "Register the module's dialects in it first."
        ) from None
    rewriter.commit()
    return result
