"""JSON in which a repeated key is an error."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from ._limits import MAX_HEADER_BYTES


def parse_json(path: str, text: memoryview, create_object: Callable[[Any], Any] = tuple) -> Any:
    """By default an object is a tuple of pairs, for `convert_pairs`."""
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"{path} has {len(text)} bytes of JSON; the limit is {MAX_HEADER_BYTES}")
    try:
        return json.loads(bytes(text), object_pairs_hook=create_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} has invalid JSON: {error}") from None


def convert_pairs(path: str, pairs: Any) -> dict[str, Any]:
    """Convert an object from `parse_json` to a dict. Its keys must be unique."""
    if type(pairs) is not tuple:
        raise ValueError(f"{path} is invalid: expected a JSON object, got {pairs!r:.80}")
    result = dict(pairs)
    if len(result) != len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{path} has a duplicate name: {name!r:.200}")
    return result
