"""The mapping in which checkpoints and modules return their tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .._native import Tensor
from .lazy import TensorSource, materialize


class TensorMap(Mapping[str, Tensor]):
    """Read-only. A lazy entry is computed at each access.

    `aliases` maps additional names, which iteration omits, to names in `sources`.
    """

    def __init__(
        self, sources: Mapping[str, TensorSource], aliases: Mapping[str, str] | None = None
    ) -> None:
        self.sources = sources
        self.aliases = aliases or {}

    def __getitem__(self, name: str) -> Tensor:
        tensor = materialize(self.sources[self.aliases.get(name, name)])
        tensor._check()
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.sources or name in self.aliases

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors>"
