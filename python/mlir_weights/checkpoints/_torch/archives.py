"""The two containers of `torch.save`: a ZIP archive, and the pickle sequence from before 1.6."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from ... import _native
from ..._arrays.lazy import TensorSource
from ..._io.reading import get_bytes, get_suffix, open_stream
from ..._native import Tensor
from .tensors import Storage, parse_storage_id
from .traversal import collect_tensors
from .unpickling import load_pickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# A local file header: its signature, and the sizes of its name and extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The end of an archive: the ZIP64 record, its locator with its offset, and the plain record.
_ZIP64_TRAILER = struct.Struct("<4s52x4s4xQ26x")
_MAX_PICKLE_BYTES = 1 << 30
_BIG_ENDIAN = "it is big-endian. Load it with torch and save it again on this machine."
_DISTRIBUTED = (
    "it is one part of a torch distributed checkpoint (.distcp). Join the parts with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch DIRECTORY OUT.pt`."
)
# A record that only another kind of archive has, and the error for it.
_OTHER_ARCHIVES = {
    **dict.fromkeys(
        ("archive_format", "serialized_exported_program.json"),
        "it is an exported program (.pt2). Load it with torch.export.load, and save its "
        "state_dict.",
    ),
    "constants.pkl": "it is a TorchScript archive. Load it with torch.jit.load, and save its "
    "state_dict().",
}


@contextlib.contextmanager
def _describe_errors(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read the torch file {path}: {error!s:.350}") from None


def _get_stem(path: str) -> str:
    """The name of a tensor that was saved alone."""
    return os.path.splitext(os.path.basename(path))[0]


def _is_concatenation(file: memoryview) -> bool:
    """A `.distcp` file is several archives end to end, so the last offsets are too low."""
    if len(file) < _ZIP64_TRAILER.size:
        return False
    start = len(file) - _ZIP64_TRAILER.size
    record_signature, locator_signature, offset = _ZIP64_TRAILER.unpack(file[start:])
    return (record_signature, locator_signature) == (b"PK\6\6", b"PK\6\7") and offset < start


class _ZipArchive:
    """The records of an archive, by their names below its top directory."""

    def __init__(self, archive: zipfile.ZipFile, data: Tensor) -> None:
        self._archive, self._data, self._file = archive, data, get_bytes(data)
        infos = archive.infolist()
        if min((info.header_offset for info in infos), default=0) != 0:
            raise ValueError("it is truncated or corrupt: its directory omits its first record")
        if any(
            info.flag_bits & 1 or info.compress_type not in (0, zlib.DEFLATED) for info in infos
        ):
            raise ValueError("it is encrypted, or compressed with a method other than deflate")
        pickle_names = [name for name in archive.namelist() if name.split("/")[-1] == "data.pkl"]
        for info in infos:
            if message := _OTHER_ARCHIVES.get(info.filename.split("/", 1)[-1]):
                raise ValueError(message)
        if len(pickle_names) != 1:
            raise ValueError(
                f"it is a ZIP archive with {len(pickle_names)} records named data.pkl; "
                "torch.save writes one"
            )
        prefix = pickle_names[0].removesuffix("data.pkl")
        self.records = {info.filename.removeprefix(prefix): info for info in infos}
        if len(self.records) != len(infos):
            raise ValueError("it has two records of one name")
        self._contents: dict[str, Tensor] = {}

    def read_record(self, name: str) -> Tensor:
        """View a stored record, or decompress a compressed one."""
        if name not in self._contents:
            if name not in self.records:
                raise ValueError(f"its record {name!r:.100} is missing")
            self._contents[name] = self._load_record(self.records[name])
        return self._contents[name]

    def _load_record(self, info: zipfile.ZipInfo) -> Tensor:
        if info.compress_type == zlib.DEFLATED:
            return _native.view(self._archive.read(info))
        signature, *sizes = _LOCAL_HEADER.unpack_from(self._file, info.header_offset)
        offset = info.header_offset + _LOCAL_HEADER.size + sum(sizes)
        is_in_file = offset + info.file_size <= len(self._file)
        if signature != b"PK\3\4" or not is_in_file or info.file_size != info.compress_size:
            raise ValueError(f"its record {info.filename!r:.100} is truncated or corrupt")
        return _native.reinterpret(self._data, offset, "ui8", [info.file_size])

    def load_object(self) -> Any:
        if "byteorder" in self.records and self._archive.read(self.records["byteorder"]) == b"big":
            raise ValueError(_BIG_ENDIAN)
        if (size := self.records["data.pkl"].file_size) > _MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle has {size} bytes; the limit is {_MAX_PICKLE_BYTES}")

        def load_storage(storage_id: Any) -> Storage:
            storage = parse_storage_id(storage_id)
            storage.set_data(self.read_record(f"data/{storage.key}"))
            return storage

        # `read` checks the CRC, so a corrupt shape or offset is an error.
        return load_pickle(io.BytesIO(self._archive.read(self.records["data.pkl"])), load_storage)


def read_torch(path: str, data: Tensor) -> dict[str, TensorSource]:
    with _describe_errors(path):
        if get_suffix(path) == ".distcp" or _is_concatenation(get_bytes(data)):
            raise ValueError(_DISTRIBUTED)
        try:
            root = _ZipArchive(zipfile.ZipFile(open_stream(data)), data).load_object()
        # `zipfile` reports an unsupported feature as a `RuntimeError`.
        except (
            zipfile.BadZipFile,
            zlib.error,
            struct.error,
            EOFError,
            OverflowError,
            RuntimeError,
        ) as error:
            raise ValueError(f"it is truncated or corrupt: {error}") from None
        return collect_tensors(root, _get_stem(path))


def read_legacy_torch(path: str, data: Tensor) -> dict[str, TensorSource]:
    """Five pickles (magic, version, system, object, storage keys), then each storage's bytes."""
    stream, file = open_stream(data), get_bytes(data)
    storages: dict[str, list[Storage]] = {}

    def load_persistent(persistent_id: Any) -> Any:
        match persistent_id:
            case ("module", module_class, *_):  # The rest is its source code.
                return module_class
        storage = parse_storage_id(persistent_id)
        storages.setdefault(storage.key, []).append(storage)
        return storage

    with _describe_errors(path):
        if load_pickle(stream) != _LEGACY_MAGIC:
            raise ValueError("it is a plain pickle. Save the state_dict() with torch.save.")
        try:
            _, system = load_pickle(stream), load_pickle(stream)
            root, keys = load_pickle(stream, load_persistent), load_pickle(stream)
        except ValueError as error:
            raise ValueError(f"it is truncated or corrupt: {error}") from None
        if ("little_endian", False) in getattr(system, "pairs", ()):
            raise ValueError(_BIG_ENDIAN)
        offset = stream.tell()
        for key in getattr(keys, "elements", ()):
            if not isinstance(key, str) or key not in storages:
                raise ValueError("it is corrupt: it lists a storage that no tensor has")
            references = storages.pop(key)
            count = int.from_bytes(file[offset : offset + 8], "little")
            size, offset = count * references[0].element_size, offset + 8
            if offset + size > len(file):
                raise ValueError(f"it is truncated: it has {len(file)} of {offset + size} bytes")
            for storage in references:
                storage.set_data(_native.reinterpret(data, offset, "ui8", [size]))
            offset += size
        if storages:
            raise ValueError(f"it is corrupt: {len(storages)} storages have no data")
        return collect_tensors(root, _get_stem(path))
