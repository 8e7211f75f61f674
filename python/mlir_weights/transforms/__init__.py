"""Rewrites of a module's constants. Each works in place, and is all or nothing.

Unknown operations and mutable globals are left as they are. What is done to a weight is recorded,
so the module still takes its model's original checkpoint.
"""

from ._cast import cast
from ._deduplicate import deduplicate
from ._fold import fold
from ._legalize import legalize_weights
from ._mixed_precision import apply_mixed_precision
from ._storage import inline, outline

__all__ = [
    "apply_mixed_precision",
    "cast",
    "deduplicate",
    "fold",
    "inline",
    "legalize_weights",
    "outline",
]
