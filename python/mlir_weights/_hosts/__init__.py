"""Host discovery, and the backend for hosts without a C API."""

from .. import _native
from . import discovery, python_backend, traversal

_native.register_callbacks(
    FindLoadedHosts=discovery.find_loaded_hosts,
    GetContextClass=discovery.get_context_class,
    CreateCarrier=discovery.create_carrier,
    DowncastAttribute=traversal.downcast_attribute,
    DescribeType=python_backend.describe_type,
    CreateTensorType=python_backend.create_tensor_type,
    CreateDense=python_backend.create_dense,
    WriteBytecode=python_backend.write_bytecode,
    ScanModule=python_backend.scan_module,
    AppendGlobals=python_backend.append_globals,
)
