# REQUIRES: transient-scope
# RUN: %python %s %host | FileCheck %s
import importlib
import sys
import weakref

import mlir_weights as mw
from support import bf16

ir = importlib.import_module(f"{sys.argv[1]}.ir")
context = ir.Context()
owner = bf16([1, 2])
weakref.finalize(owner, print, "the source is released")

with context.transient_scope():
    dense_view = mw.view(mw.dense(owner + owner, context=context))
    resource_view = mw.view(mw.resource(owner[...], "w", context=context))
del owner

# CHECK-NOT: released
# CHECK: after the scope: [2 4] [1 2]
print("after the scope:", dense_view.numpy(), resource_view.numpy())

# CHECK-NEXT: after the context: [2 4] [1 2]
del context
print("after the context:", dense_view.numpy(), resource_view.numpy())

# CHECK-NEXT: the source is released
# CHECK-NEXT: the views are deleted
del dense_view, resource_view
print("the views are deleted")
