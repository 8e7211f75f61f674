"""Has MLIR parse a module with a placeholder for each resource.

The blobs are then bound as views. So no host copies one, no declaration reserves a key, and
the module holds each blob's own memory instead of another context.
"""

from __future__ import annotations

from typing import Any, Protocol

from .. import _native
from .._io.reading import get_bytes
from .._ir.metadata import ExternalResource
from .._ir.rewriter import Rewriter
from .._native import Tensor


class Document(Protocol):
    external_resources: list[ExternalResource]

    def render(self, table: _native.BlobTable, context: Any) -> Tensor:
        """The serialized module with the placeholders of `table`, followed by a NUL."""


class ParseError(ValueError):
    """Holds MLIR's diagnostic."""


def parse_placeholders(document: Document, table: _native.BlobTable, context: Any) -> Any:
    table.renew_placeholders()
    source = document.render(table, context)
    if (module := _native.parse_in_place(source, context)) is not None:
        return module
    # The host has no C API, or the parse failed and this repeats it for the diagnostic.
    ir = _native.get_bindings(context)
    try:
        return ir.Module.parse(bytes(get_bytes(source)[:-1]), context)
    except ir.MLIRError as error:
        message = str(error).removeprefix("Unable to parse module assembly:\n")
        raise ParseError(message.replace('"-":', "line ")[:300]) from None
    except (RuntimeError, UnicodeDecodeError):
        raise ParseError("the error is at text that is not UTF-8") from None


def parse_document(
    document: Document, table: _native.BlobTable, context: Any
) -> tuple[Any, Rewriter]:
    """Return the module, and a rewriter whose commit binds the blobs of `table`."""
    while True:
        module = parse_placeholders(document, table, context)
        rewriter = Rewriter(module, table)
        if not (unreachable := rewriter.resources.find_unreachable()):
            rewriter.metadata.external_resources += document.external_resources
            return module, rewriter
        # These are inside attributes that we cannot rebuild, so MLIR must read their blobs.
        for index in unreachable:
            table.embed(index)
