"""Error messages about many tensors, which stay short."""

from __future__ import annotations

from collections.abc import Sequence

MAX_MESSAGE_LENGTH = 499
_MAX_NAME_LENGTH = 90


def quote_name(name: str) -> str:
    text, half = repr(name), _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[:half]}...{text[-half:]}"


def join_items(items: Sequence[str], separator: str, max_length: int) -> str:
    """As many of `items` as fit in `max_length` characters, and the count of the rest."""
    suffix_length, shown = len(f"{separator}and {len(items)} more"), 1
    while (
        shown < len(items) and len(separator.join(items[: shown + 1])) + suffix_length <= max_length
    ):
        shown += 1
    text = separator.join(items[:shown])[: max_length - suffix_length]
    return text + (f"{separator}and {len(items) - shown} more" if shown < len(items) else "")


def join_names(names: Sequence[str], max_length: int = 150) -> str:
    return join_items([quote_name(name) for name in names], ", ", max_length)
