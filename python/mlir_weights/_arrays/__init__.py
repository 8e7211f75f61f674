"""Import and export of each framework's arrays, donation, and lazy tensors."""

import importlib

import numpy as np

from .. import _native
from . import adapters, donation, dtypes, methods

methods.install_methods()
_native.register_callbacks(
    NdarrayType=np.ndarray,
    GetNumpyDtype=dtypes.get_numpy_dtype,
    GetDtypeName=dtypes.get_dtype_name,
    ConvertWithNumpy=dtypes.convert_with_numpy,
    DonationType=donation.Donation,
    AdaptArray=adapters.adapt_array,
    AdaptViaNumpy=adapters.adapt_via_numpy,
    NumpySampleCapsules=adapters.create_sample_capsules,
    RegisterTorch=lambda: importlib.import_module(".torch", __name__),
)
