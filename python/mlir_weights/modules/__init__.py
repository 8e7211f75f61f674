"""The weights of whole modules: list, compare, swap, externalize, save, load and move them."""

from ._attach import attach
from ._compare import WeightDiff, compare_weights
from ._externalize import externalize_weights, internalize_weights, prepare_parameters
from ._globals import import_checkpoint
from ._load import load, transfer
from ._runtime import create_parameter_index
from ._save import save
from ._weights import get_weight_info, weights

__all__ = [
    "WeightDiff",
    "attach",
    "compare_weights",
    "create_parameter_index",
    "externalize_weights",
    "get_weight_info",
    "import_checkpoint",
    "internalize_weights",
    "load",
    "prepare_parameters",
    "save",
    "transfer",
    "weights",
]
