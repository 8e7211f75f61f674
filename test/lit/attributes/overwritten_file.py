# RUN: rm -rf %t && mkdir %t && %python %s %host %t/model.safetensors | FileCheck %s
import importlib
import os
import sys
from pathlib import Path

os.environ.pop("MLIR_WEIGHTS_POSIX_ONLY", None)  # Leases have no POSIX fallback.

import mlir_weights as mw
from support import bf16

ir, path = importlib.import_module(f"{sys.argv[1]}.ir"), Path(sys.argv[2])


def print_state(event):
    """Whether the file is leased, and which files of its directory are mapped."""
    is_leased = f":{path.stat().st_ino} " in Path("/proc/locks").read_text()
    lines = Path("/proc/self/maps").read_text().splitlines()
    prefix = f"{path.parent.resolve()}/"
    mapped = ["copy" if "(deleted)" in line else "original" for line in lines if prefix in line]
    print(f"{event}: leased={is_leased} mapped={mapped}")


mw.save_checkpoint({"w": bf16([1, 2])}, path)
context = ir.Context()
module = mw.import_checkpoint(path, context=context)

# CHECK: imported: leased=True mapped=['original']
print_state("imported")

# CHECK-NEXT: overwritten: leased=False mapped=['copy']
path.write_bytes(b"")
print_state("overwritten")

# CHECK: w: "0x{{[0-9A-F]+}}803F0040"
print(module)

# CHECK: module deleted: leased=False mapped=['copy']
del module
print_state("module deleted")

# CHECK-NEXT: context deleted: leased=False mapped=[]
del context
print_state("context deleted")
