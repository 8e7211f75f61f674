"""MLIR's text, apart from its blobs.

A blob is `key: "0x<alignment, 4 bytes><data>"` in the `builtin` group of `dialect_resources`,
within `{-# ... #-}`. MLIR reads and prints that slowly and whole, so both are done here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .. import _native
from .._arrays.lazy import iterate_chunks
from .._io.reading import get_bytes
from .._io.writing import Data, Write
from .._ir.metadata import ExternalResource
from .._ir.types import format_string
from .._native import Tensor
from ._bytecode import Blob

_TRIVIA = rb"(?:\s|//[^\r\n]*)*+"
_TOKEN = _TRIVIA + rb'("[^"\\]*+(?:\\.[^"\\]*+)*+"|#-\}|[\w$.]+|.?)'
_BLOB_START = _TRIVIA + rb'"0x(\w{0,8})'
_HEX_CHUNK_SIZE = 256 << 10
_UTF8_BOM = b"\xef\xbb\xbf"


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class _MetadataParser:
    """Parses one `{-# ... #-}` section."""

    def __init__(self, text: memoryview, position: int) -> None:
        self._text, self.position = text, position
        self._token_pattern = re.compile(_TOKEN, re.DOTALL)

    def read_token(self) -> str:
        match = self._token_pattern.match(self._text, self.position)
        assert match  # The pattern may be empty.
        self.position = match.end()
        return match[1].decode(errors="surrogateescape")

    def _check_token(self, token: str, expected: str) -> None:
        if token != expected:
            found = repr(token[:40]) if token else "the end of the file"
            raise ValueError(f"expected {expected!r} before byte {self.position}, found {found}")

    def iterate_keys(self, opening: str | None, closing: str) -> Iterator[str]:
        """Yield the key of each `key: value`. The caller reads the value."""
        if opening:
            self._check_token(self.read_token(), opening)
        token = self.read_token()
        while token != closing:
            self._check_token(self.read_token(), ":")
            yield _native.unquote_key(token)
            if (token := self.read_token()) != closing:
                self._check_token(token, ",")
                token = self.read_token()

    def read_blob(self, key: str) -> tuple[Tensor, int]:
        try:
            match = re.compile(_BLOB_START).match(self._text, self.position)
            if not match or len(match[1]) < 8:
                raise ValueError("it does not start with an alignment")
            alignment = int.from_bytes(bytes.fromhex(match[1].decode()), "little") or 1
            if alignment & (alignment - 1):
                raise ValueError(f"its alignment is {alignment}, which is not a power of two")
            data = _native.from_hex(self._text[match.end() :])
        except ValueError as error:
            raise ValueError(f"the blob of {key!r} is corrupt: {error}") from None
        self.position = match.end() + 2 * data.nbytes + 1
        return data, alignment


class TextDocument:
    """Text to be parsed with a placeholder for each resource."""

    def __init__(self, text: Data) -> None:
        text = memoryview(text)
        if text[: len(_UTF8_BOM)] == _UTF8_BOM:
            text = text[len(_UTF8_BOM) :]
        # Runs of text, each followed by the index of a key, or by nothing.
        self._pieces: list[tuple[memoryview, int | None]] = []
        self.blobs: dict[str, tuple[Tensor, int]] = {}
        self.external_resources: list[ExternalResource] = []
        # The group, key and value token of each resource of another dialect.
        self._dialect_resources: list[tuple[str, str, str]] = []
        indices: dict[str, int] = {}
        while text:
            position, (tokens, end) = 0, _native.scan_text(text)
            for start, stop, key in tokens:
                self._pieces.append((text[position:start], indices.setdefault(key, len(indices))))
                position = stop
            self._pieces.append((text[position:end], None))
            text = text[self._read_metadata(text, end) if end < len(text) else end :]
        self.keys = list(indices)

    def _read_metadata(self, text: memoryview, position: int) -> int:
        parser = _MetadataParser(text, position + len("{-#"))
        for section in parser.iterate_keys(None, "#-}"):
            if section not in ("dialect_resources", "external_resources"):
                raise ValueError(f"its file metadata has the unknown section {section[:40]!r}")
            for group in parser.iterate_keys("{", "}"):
                for key in parser.iterate_keys("{", "}"):
                    if section == "external_resources":
                        token = parser.read_token()
                        value = {"true": True, "false": False}.get(
                            token, _native.unquote_key(token)
                        )
                        self.external_resources.append((group, key, value))
                    elif group == "builtin":
                        self.blobs[key] = parser.read_blob(key)
                    else:
                        self._dialect_resources.append((group, key, parser.read_token()))
        return parser.position

    def merge_keys(self, rename_key: Callable[[str], str]) -> None:
        """Rename the keys, of which several may become one."""
        indices: dict[str, int] = {}
        merged = [indices.setdefault(rename_key(key), len(indices)) for key in self.keys]
        self._pieces = [(text, None if i is None else merged[i]) for text, i in self._pieces]
        self.keys = list(indices)

    def create_table(self) -> _native.BlobTable:
        table = _native.BlobTable()
        for key in self.keys:
            table.append(key, self.blobs.get(key))
        return table

    def render(self, table: _native.BlobTable, context: Any) -> Tensor:
        """Copy the text into one buffer that ends in a NUL, and release the original."""
        entries = table.list_parsed_entries(context)
        tokens = [_encode_text(_native.quote_key(key)) for key, _ in entries]
        tail: list[bytes] = []
        write_resources(
            dict(entries), [], lambda data: tail.append(bytes(data)), self._dialect_resources
        )
        tail.append(b"\0")
        size = sum(len(text) + (0 if i is None else len(tokens[i])) for text, i in self._pieces)
        output = _native.allocate(size + sum(map(len, tail)))
        buffer, position, pieces = get_bytes(output), 0, []
        for text, index in self._pieces:
            copy = buffer[position : position + len(text)]
            copy[:] = text
            pieces.append((copy, index))
            position += len(text)
            if index is not None:
                buffer[position : position + len(tokens[index])] = tokens[index]
                position += len(tokens[index])
        buffer[position:] = b"".join(tail)
        self._pieces = pieces
        return output


def print_document(op: Any) -> TextDocument:
    """Print with locations, in the generic form, which changes least between versions of MLIR."""
    # In a local scope, MLIR does not print the blobs.
    return TextDocument(
        op.get_asm(
            binary=True, use_local_scope=True, enable_debug_info=True, print_generic_op_form=True
        )
    )


def write_operations(op: Any, rename_key: Callable[[str], str], write: Write) -> None:
    """Stream the text of `op` without its blobs."""
    writer = _native.TextWriter(rename_key, write)
    op.print(file=writer, binary=True, use_local_scope=True)
    writer.close()
    write(b"\n")


def _write_blob(blob: Blob, write: Write) -> None:
    assert blob
    write(b'"0x' + blob[1].to_bytes(4, "little").hex().upper().encode())
    digits = bytearray()
    for chunk in iterate_chunks(blob[0]):
        data = get_bytes(chunk)
        for start in range(0, len(data), _HEX_CHUNK_SIZE):
            _native.to_hex(data[start : start + _HEX_CHUNK_SIZE], digits)
            write(digits)
    write(b'"')


def _format_value(value: bool | str) -> str:
    return str(value).lower() if isinstance(value, bool) else format_string(value)


def write_resources(
    blobs: Mapping[str, Blob],
    externals: Sequence[ExternalResource],
    write: Write,
    dialect_resources: Sequence[tuple[str, str, str]] = (),
) -> None:
    """Write the `{-# ... #-}` section, if it has any entry."""
    sections: dict[str, dict[str, dict[str, Any]]] = {}
    entries: list[tuple[str, str, str, Any]] = [
        *(("dialect_resources", "builtin", key, blob) for key, blob in blobs.items() if blob),
        *(("dialect_resources", *entry) for entry in dialect_resources),
        *(("external_resources", g, key, _format_value(value)) for g, key, value in externals),
    ]
    for section, group, key, value in entries:
        sections.setdefault(section, {}).setdefault(group, {})[key] = value
    if sections:
        write(b"\n{-#")
        _write_entries(sections, 1, write)
        write(b"\n#-}\n")


def _write_entries(entries: dict[str, Any], depth: int, write: Write) -> None:
    separator, indent = "", "\n" + "  " * depth
    for key, value in entries.items():
        write(_encode_text(f"{separator}{indent}{_native.quote_key(key)}: "))
        separator = ","
        if isinstance(value, dict):
            write(b"{")
            _write_entries(value, depth + 1, write)
            write(_encode_text(indent + "}"))
        elif isinstance(value, str):
            write(_encode_text(value))
        else:
            _write_blob(value, write)
