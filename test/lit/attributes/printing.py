# RUN: %python %s %host | FileCheck %s
import importlib
import sys

import numpy as np

import mlir_weights as mw
from support import bf16, create_attribute_module

ir = importlib.import_module(f"{sys.argv[1]}.ir")

with ir.Context() as context:
    context.allow_unregistered_dialects = True
    matrix = bf16([[0, 1, 2], [3, 4, 5]])

    # CHECK: test.w = dense_resource<weight> : tensor<2x3xbf16>
    # CHECK: weight: "0x020000000000803F004040408040A040"
    print(create_attribute_module(ir, w=mw.resource(matrix, "weight")))

    # CHECK: test.w = dense_resource<transposed> : tensor<3x2xbf16>
    # CHECK: transposed: "0x0200000000004040803F80400040A040"
    print(create_attribute_module(ir, w=mw.resource(matrix.T, "transposed")))

    # CHECK: test.w = dense_resource<rounded> : tensor<bf16>
    # CHECK: rounded: "0x020000004940"
    print(create_attribute_module(ir, w=mw.resource(np.float32(3.14), "rounded", dtype="bf16")))

    # CHECK: dense<[0.000000e+00, 3.000000e+00]> : tensor<2xbf16>
    print(mw.dense(matrix[:, 0]))

    # CHECK-NEXT: dense_resource<weight_1> : tensor<6xbf16>
    print(mw.resource(matrix, "weight", type=ir.Type.parse("tensor<6xbf16>")))
