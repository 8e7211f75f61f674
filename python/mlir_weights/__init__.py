"""Weights as MLIR attributes without a copy, and back, for whichever MLIR you have."""

from . import _hosts  # noqa: F401 - registers its callbacks
from ._arrays.donation import donatable
from ._arrays.statistics import Statistics, compute_statistics
from ._arrays.tensors import convert, view
from ._attributes import dense, get_from_ndarray, install, resource, resources
from ._ir.records import WeightInfo
from ._native import Tensor
from .checkpoints import open_checkpoint, save_checkpoint
from .modules import (
    WeightDiff,
    attach,
    compare_weights,
    create_parameter_index,
    externalize_weights,
    get_weight_info,
    import_checkpoint,
    internalize_weights,
    load,
    prepare_parameters,
    save,
    transfer,
    weights,
)

__version__ = "0.2.0"
__all__ = [
    "Statistics",
    "Tensor",
    "WeightDiff",
    "WeightInfo",
    "attach",
    "compare_weights",
    "compute_statistics",
    "convert",
    "create_parameter_index",
    "dense",
    "donatable",
    "externalize_weights",
    "get_from_ndarray",
    "get_weight_info",
    "import_checkpoint",
    "install",
    "internalize_weights",
    "load",
    "open_checkpoint",
    "prepare_parameters",
    "resource",
    "resources",
    "save",
    "save_checkpoint",
    "transfer",
    "view",
    "weights",
]
