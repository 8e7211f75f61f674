"""Frontend importers that borrow the model's weights. None imports its framework until called."""

from . import fx, jax, onnx, turbine

__all__ = ["fx", "jax", "onnx", "turbine"]
