"""The stored form of a module's records: JSON, in one attribute of the module.

docs/formats.md specifies format 2, and format 1, which is migrated on reading.
"""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any, get_args

from .. import _native
from .._arrays.replay import INFINITY_BITS, Step
from .records import DEFAULT_RECORD, OperationTemplate, Origin, Record, Stage, Storage
from .types import TensorType

METADATA_NAME = "mlir_weights.metadata"
FORMAT_1_NAME = "mlir_weights.names"
_VERSION = 2
_ORIGINS, _STORAGES = get_args(Origin.__value__), get_args(Storage.__value__)

# The group, the key, and a boolean or a string. A string that starts with `0x` is a blob.
type ExternalResource = tuple[str, str, bool | str]


@dataclass(slots=True)
class Metadata:
    # Only the records that differ from the default.
    records: dict[str, Record] = field(default_factory=dict)
    # The weight's name for each resource key that is not its own name.
    key_names: dict[str, str] = field(default_factory=dict)
    # The file's `external_resources`, which MLIR's Python bindings would drop.
    external_resources: list[ExternalResource] = field(default_factory=list)


def _encode_record(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: value
        for name, value, default in zip(Record._fields, record, DEFAULT_RECORD, strict=True)
        if value != default
    }
    if record.merged:
        fields["merged"] = {name: _encode_record(each) for name, each in record.merged}
    return fields


def encode_metadata(metadata: Metadata) -> str | None:
    """None if there is nothing to store."""
    groups: dict[Record, list[str]] = {}
    for name, record in metadata.records.items():
        groups.setdefault(record, []).append(name)
    content = {
        "weights": [{"names": names, **_encode_record(each)} for each, names in groups.items()],
        "keys": metadata.key_names,
        "external_resources": metadata.external_resources,
    }
    if not (content := {name: value for name, value in content.items() if value}):
        return None
    return json.dumps({"version": _VERSION, **content}, separators=(",", ":"))


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(1024)
def _decode_type(shape: tuple[int, ...], spelling: str) -> TensorType:
    _native.get_element_type(spelling)
    return TensorType(tuple(map(int, shape)), spelling)


def _decode_stage(input_type: Any, steps: Any, suffix: str) -> Stage:
    stage = Stage(_decode_type(*input_type), tuple(Step(*step) for step in steps), suffix + "")
    if any(step.check == "range" and step.argument not in INFINITY_BITS for step in stage.steps):
        raise ValueError("a checked cast must be to bf16 or f16")
    return stage


def _decode_record(
    names: object = (),
    origin: Origin = "checkpoint",
    aliases: Any = (),
    stages: Any = (),
    merged: Any = None,
    storage: Storage = "resource",
    type: Any = None,
    digest: str | None = None,
    alignment: int = 1,
    templates: Any = (),
) -> Record:
    if origin not in _ORIGINS:
        raise ValueError(f"unknown origin {origin!r}")
    if storage not in _STORAGES:
        raise ValueError(f"unknown storage {storage!r}")
    return Record(
        origin,
        tuple(aliases),
        tuple(_decode_stage(*_convert_to_tuples(stage)) for stage in stages) if stages else (),
        tuple((k, _decode_record(**v)) for k, v in merged.items()) if merged else (),
        storage,
        type and _decode_type(tuple(type[0]), type[1]),
        digest,
        alignment,
        tuple(OperationTemplate(*_convert_to_tuples(each)) for each in templates)
        if templates
        else (),
    )


def decode_metadata(text: str | None, into: Metadata) -> None:
    try:
        content = json.loads(text or "")
        if (version := content["version"]) == _VERSION:
            for fields in content.get("weights", ()):
                into.records |= dict.fromkeys(fields["names"], _decode_record(**fields))
            into.key_names |= content.get("keys", {})
            into.external_resources += map(tuple, content.get("external_resources", ()))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"the module's {METADATA_NAME} attribute is corrupt ({error!s:.200}). "
            "Restore the file, or import the model again."
        ) from None
    if version != _VERSION:
        raise ValueError(
            f"the module's {METADATA_NAME} has format {version!r:.20}, and this release reads "
            f"up to {_VERSION}. Upgrade mlir-weights."
        )


def migrate_format_1(location: str) -> dict[str, Record]:
    """Read the records in the text of a format 1 module's location."""
    found = re.search(f'"{re.escape(FORMAT_1_NAME)}=[^"]*"', location)
    if not found:
        return {}
    stored = json.loads(_native.unquote_key(found[0]).partition("=")[2])
    inline = {name: Record(storage="inline", digest=d) for name, d in stored["fixed"].items()}
    return inline | {
        name: inline.get(name, DEFAULT_RECORD)._replace(aliases=tuple(aliases))
        for name, aliases in stored["tied"].items()
    }
