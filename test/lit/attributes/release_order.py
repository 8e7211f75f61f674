# RUN: %python %s %host | FileCheck %s
import importlib
import sys
import weakref

import mlir_weights as mw
from support import bf16, create_attribute_module

ir = importlib.import_module(f"{sys.argv[1]}.ir")
context = ir.Context()
owner = bf16([1, 2])
weakref.finalize(owner, print, "the data is released")
module = create_attribute_module(ir, context, w=mw.resource(owner[...], "w", context=context))

# CHECK-NOT: released
# CHECK: the array is deleted
del owner
print("the array is deleted")

# CHECK-NEXT: [1 2]
print(mw.weights(module)["w"].numpy())

# CHECK-NEXT: the module is deleted
del module
print("the module is deleted")

# CHECK-NEXT: the data is released
# CHECK-NEXT: the context is deleted
# CHECK-NOT: released
del context
print("the context is deleted")
