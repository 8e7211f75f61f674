"""The record of a weight: where it comes from, and what was done to it."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .._arrays.lazy import TensorSource, iterate_chunks
from .._arrays.replay import Step
from .._io.reading import get_bytes
from .types import TensorType

type Origin = Literal["checkpoint", "constant", "outlined"]
type Storage = Literal["resource", "inline", "parameter", "argument"]

# An importer starts a name with this to mark a constant of the program.
CONSTANT_PREFIX = "__const."


class Stage(NamedTuple):
    """What one transform did to a weight."""

    input_type: TensorType
    steps: tuple[Step, ...]
    # What it appended to the name.
    suffix: str = ""


class OperationTemplate(NamedTuple):
    """The operation that held an externalized weight, without its value."""

    name: str
    # The attribute that held the value.
    value_name: str
    # The text of each other attribute.
    attributes: tuple[tuple[str, str], ...] = ()


class Record(NamedTuple):
    """A weight's provenance. It omits the name, so that weights with one history share it."""

    origin: Origin = "checkpoint"
    # The other names of the checkpoint's tensor.
    aliases: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()
    # The name and record of each weight that `deduplicate` merged into this one.
    merged: tuple[tuple[str, Record], ...] = ()
    storage: Storage = "resource"
    # The stored type, unless a resource or a parameter attribute has it.
    type: TensorType | None = None
    # Of the stored bytes, where they are inline, or are merged and have left the module.
    digest: str | None = None
    # What the blob declared before it was split out.
    alignment: int = 1
    templates: tuple[OperationTemplate, ...] = ()


class Input(NamedTuple):
    """A name and type under which a weight can be supplied, and the steps that then remain."""

    name: str
    type: TensorType
    steps: tuple[Step, ...]


class WeightInfo(NamedTuple):
    """Where a weight comes from, and what was done to it.

    Attributes:
        name: The name that `weights` and `attach` use.
        aliases: Tied names, any one of which supplies the weight.
        merged_names: Distinct weights that `deduplicate` found equal. All must be supplied.
        source_name: The name of the checkpoint tensor that it derives from.
        source_type: That tensor's type, such as "tensor<2x3xf32>"; None if it is unknown.
        steps: What leads from that tensor to the stored bytes.
        origin: "checkpoint", "constant" or "outlined".
        storage: "resource", "inline", "parameter" or "argument".
    """

    name: str
    aliases: tuple[str, ...]
    merged_names: tuple[str, ...]
    source_name: str
    source_type: str | None
    steps: tuple[Step, ...]
    origin: Origin
    storage: Storage


DEFAULT_RECORD = Record()
_CONSTANT_RECORD = Record("constant")


def get_default_record(name: str) -> Record:
    return _CONSTANT_RECORD if name.startswith(CONSTANT_PREFIX) else DEFAULT_RECORD


def list_members(name: str, record: Record) -> list[tuple[str, Record]]:
    """The weight itself, and those that were merged into it."""
    return [(name, record), *record.merged]


def list_stage_names(name: str, record: Record) -> list[str]:
    """The name after each stage and before the first, latest first."""
    names = [name]
    for stage in reversed(record.stages):
        names.append(names[-1].removesuffix(stage.suffix))
    return names


def get_source_name(name: str, record: Record) -> str:
    return list_stage_names(name, record)[-1]


def list_input_names(name: str, record: Record) -> list[str]:
    return [*dict.fromkeys(list_stage_names(name, record)), *record.aliases]


def iterate_inputs(name: str, record: Record, types: Sequence[TensorType]) -> Iterator[Input]:
    """Each way to supply one member of a weight of `types`, with the fewest steps first."""
    inputs = [Input(name, type_, ()) for type_ in types]
    names, steps = list_stage_names(name, record), tuple[Step, ...]()
    for stage_name, stage in zip(names[1:], reversed(record.stages), strict=True):
        steps = stage.steps + steps
        inputs.append(Input(stage_name, stage.input_type, steps))
    for each in inputs:
        yield each
        if each.name == names[-1]:
            yield from (each._replace(name=alias) for alias in record.aliases)


@functools.lru_cache(256)
def append_stage(record: Record, stage: Stage) -> Record:
    merged = tuple((name + stage.suffix, append_stage(each, stage)) for name, each in record.merged)
    return record._replace(stages=(*record.stages, stage), merged=merged, digest=None, alignment=1)


def get_logical_type(record: Record, stored: TensorType) -> TensorType:
    """The weight's type for users, which differs where it is stored as integers of its bits."""
    is_legalized = record.stages and [s.kind for s in record.stages[-1].steps] == ["bitcast"]
    return record.stages[-1].input_type if is_legalized else stored


def create_weight_info(name: str, record: Record, stored_type: object) -> WeightInfo:
    source_type = record.stages[0].input_type if record.stages else stored_type
    return WeightInfo(
        name,
        record.aliases,
        tuple(get_source_name(*member) for member in record.merged),
        get_source_name(name, record),
        None if source_type is None else str(source_type),
        tuple(step for stage in record.stages for step in stage.steps),
        record.origin,
        record.storage,
    )


def compute_digest(source: TensorSource) -> str:
    """The first 16 hex digits of the SHA-256 of the elements, in C order."""
    digest = hashlib.sha256()
    for chunk in iterate_chunks(source):
        digest.update(get_bytes(chunk))
    return digest.hexdigest()[:16]
