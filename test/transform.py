"""For lit: `transform.py HOST FILE TRANSFORM [option=value...]` prints the result."""

import sys

import mlir_weights as mw
from mlir_weights import transforms
from mlir_weights.modules._save import write_module
from support import create_context

host, path, name, *pairs = sys.argv[1:]
options = {k: int(v) if v.isdigit() else v for k, v in (pair.split("=") for pair in pairs)}
module = mw.load(path, context=create_context(host))
getattr(transforms, name)(module, **options)
assert module.operation.verify()
assert getattr(transforms, name)(module, **options) == 0
write_module(module, sys.stdout.buffer, bytecode=False)
