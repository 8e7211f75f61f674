"""What the importers share: the choice of a host, and weights that come from a checkpoint."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource
from .._arrays.replay import Step
from .._arrays.sources import get_source
from .._hosts import discovery
from .._ir.messages import join_names, quote_name
from .._ir.records import Stage
from .._ir.rewriter import Rewriter
from .._ir.types import TensorType
from .._types import Checkpoint
from ..modules._matching import TensorSet
from ..modules._renaming import RenameFunction, infer_rename
from ..transforms._legalize import legalize_for_iree

TORCH_HOSTS = ("iree.compiler", "torch_mlir")


def choose_context(context: Any, hosts: Sequence[str]) -> Any:
    """The context that is given, else the current one, else a new one of the first of `hosts`."""
    try:
        context = _native.choose_context(context)
    except RuntimeError:
        return discovery.create_context(discovery.find_installed_host(hosts))
    discovery.register_dialects(discovery.get_package(context), context)
    return context


def open_frontend(context: Any, module: str, hosts: Sequence[str] = TORCH_HOSTS) -> tuple[Any, Any]:
    """The context, and its host's `extras.<module>`."""
    context = choose_context(context, hosts)
    package = discovery.get_package(context)
    name = f"{package}.extras.{module}"
    try:
        return context, importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or "?"):
            raise
        raise ValueError(
            f"{package} has no {module}. Pass a context of {' or '.join(hosts)}."
        ) from None


def legalize_for_host(rewriter: Rewriter) -> None:
    """A module in a context with IREE's dialects is meant for IREE."""
    if discovery.has_operation(rewriter.op.context, "flow.tensor.bitcast"):
        legalize_for_iree(rewriter)


class WeightSupplier:
    """Takes the weights that a model has no data for from a checkpoint.

    A group is the tied names of one weight.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = TensorSet(checkpoint, convert=True)
        self._rename: RenameFunction | None = None

    def choose_rename(self, groups: Iterable[list[str]], required: list[list[str]]) -> None:
        names = {name for group in groups for name in group}
        rename = infer_rename(names, required, self._tensors.arrays, allows_subset=False)
        self._rename = rename or self._rename

    def find_key(self, name: str) -> str | None:
        key = self._rename(name) if self._rename else name
        return key if key in self._tensors.arrays else None

    def require_names(self, groups: Iterable[list[str]]) -> None:
        if missing := [group[0] for group in groups if not any(map(self.find_key, group))]:
            first = quote_name(next(iter(self._tensors.arrays), ""))
            raise ValueError(
                f"weights= has no tensor for {join_names(missing, 200)}; its first is {first}. "
                "Pass the model's own checkpoint, or a mapping with the model's names."
            )

    def rename_group(self, group: list[str]) -> list[str]:
        """The checkpoint's names for `group`, starting with one that it has."""
        names = [(self._rename and self._rename(name)) or name for name in group]
        return sorted(dict.fromkeys(names), key=lambda name: name not in self._tensors.arrays)

    def get_source(
        self, group: list[str], type_: TensorType
    ) -> tuple[TensorSource, tuple[Stage, ...]]:
        """The data for a renamed group, and the conversion that `attach` is to replay."""
        key = group[0]
        given = get_source(self._tensors.arrays[key], key)
        if _native.is_compatible(given.shape, given._element, *type_):
            return given, ()
        if (source := self._tensors.convert_source(key, given, type_)) is None:
            actual = TensorType(given.shape, given._element)
            raise ValueError(
                f"{quote_name(key)} is {type_} in the model, but {actual} in weights=. "
                "Pass the model's own checkpoint."
            )
        if hasattr(source, "with_element"):
            return source, ()  # Dequantization is not recorded as a step: it needs the scales.
        stage = Stage(
            TensorType(type_.shape, given._element), (Step("cast", type_.element, "overflow"),)
        )
        return source, (stage,)
