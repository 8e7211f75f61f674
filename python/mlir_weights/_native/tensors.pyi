"""`Tensor`, and the native functions from tensors to tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, final

import numpy as np
from numpy.typing import NDArray

from .._arrays.quantization import Quantization

@final
class Tensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def data_ptr(self) -> int: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def _packed(self) -> bool: ...
    @property
    def _element(self) -> str: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def quantization(self) -> Quantization | None: ...
    @property
    def _quantization(self) -> tuple[str, tuple[int, ...]] | None: ...
    def _check(self) -> None: ...
    def _to_numpy(self) -> NDArray[Any]: ...
    def numpy(self) -> NDArray[Any]: ...
    def torch(self, copy: bool | None = None) -> Any: ...
    def jax(self) -> Any: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack__(
        self,
        stream: None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: object, /) -> Tensor: ...

class Bytes:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class ScaledDecoder:
    """A batch of matrices with a scale for each block, of which edge blocks may be partial.

    An element is `(code - (zero_point + zero_point_offset)) * (scale * multiplier / divisor)`.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zero_points: Tensor | None,
        matrix_shape: tuple[int, int],
        block_shape: tuple[int, int],
        zero_point_offset: float,
        multiplier: float,
        divisor: float,
    ) -> None: ...
    def decode(
        self,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: object,
        overflow: str,
        name: str,
        /,
    ) -> Tensor:
        """Compute a strided window. `offset` and `strides` count elements."""

def with_quantization(tensor: Tensor, block_type: str, logical_shape: Sequence[int]) -> Tensor:
    """A view of `ui8` rows, marked as GGUF blocks that a conversion dequantizes."""

def compute_statistics(
    chunks: Iterable[Tensor], /
) -> tuple[float, float, float, float, int, int, int]: ...
def compute_histogram(
    chunks: Iterable[Tensor], low: float, high: float, bin_count: int, /
) -> list[int]: ...
def compute_difference(first: Tensor, second: Tensor, /) -> tuple[float, float]: ...
def view(array: object, /) -> Tensor: ...
def convert(
    array: object, dtype: object, overflow: str = "raise", name: str | None = None
) -> Tensor: ...
def restride(
    tensor: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int], /
) -> Tensor:
    """Another view within the bytes of `tensor`. `offset` has the unit of the strides."""

def borrow(array: object, name: str | None) -> Tensor:
    """As `view`, but it neither pins the array nor consumes a donation."""

def reinterpret(
    bytes: Tensor, offset: int, dtype: object, shape: Sequence[int], packed: bool = False
) -> Tensor: ...
def export_bytes(tensor: Tensor, /) -> Bytes:
    """The elements in C order, copied if they are not stored so."""

def allocate(size: int, /) -> Tensor:
    """Uninitialized bytes, on huge pages if `size` is large."""

def pack(tensor: Tensor, /) -> Tensor: ...
def find_largest_bits(tensor: Tensor, mask: int, /) -> int: ...
def to_hex(data: memoryview, out: bytearray, /) -> None: ...
def from_hex(text: memoryview, /) -> Tensor:
    """Decode the hexadecimal digits of `text`, up to its first quote."""

def map_file(descriptor: int, path: str, /) -> Tensor: ...
def read_cpu_quota(process_directory: str, /) -> int:
    """The cgroups' quota in CPUs, or 0 for none, from a directory such as /proc/self."""

def get_element_type(dtype: object) -> tuple[str, str, int, bool]:
    """The MLIR name, the numpy name, the bits, and whether it is a real float."""

def select_kernels(name: str, /) -> bool: ...
def get_thread_count() -> int: ...
