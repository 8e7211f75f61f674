# RUN: rm -rf %t && mkdir %t && cd %t && %python %s
import numpy as np

import mlir_weights as mw

weights = {"w": np.arange(512, dtype=np.float32).reshape(2, 256), "odd\x1b[0m": np.int8([1])}
mw.save_checkpoint(weights, "a.safetensors")
mw.save_checkpoint(weights | {"w": np.full((2, 256), 1e5, np.float32)}, "b.safetensors")
mw.save_checkpoint({"w": np.int8([1])}, "wrong.safetensors")
mw.save_checkpoint({"w": np.float32([1, 3, np.nan, np.inf])}, "bad.safetensors")
mw.save_checkpoint(weights | {"v": np.full((2, 256), 1e5)}, "renamed.safetensors")

# RUN: %mlir-weights import a.safetensors --dtype bf16 | FileCheck %s --check-prefix=IMPORT
# IMPORT: ml_program.global{{.*}}dense_resource<w> : tensor<2x256xbf16>
# IMPORT: w: "0x020000000000803F0040

# RUN: %mlir-weights import - -o m.mlirbc < a.safetensors
# RUN: %mlir-weights inspect m.mlirbc | FileCheck %s --check-prefix=INSPECT
# RUN: %mlir-weights inspect a.safetensors | FileCheck %s --check-prefix=INSPECT
# INSPECT: w tensor<2x256xf32> 2.0 KiB
# INSPECT-NEXT: odd\x1b[0m tensor<1xi8> 1 B
# INSPECT-NEXT: 2 tensors, 2.0 KiB

# RUN: %mlir-weights inspect --json - < m.mlirbc | FileCheck %s --check-prefix=JSON
# JSON: "name": "w",
# JSON-NEXT: "type": "tensor<2x256xf32>",
# JSON: "count": 2,
# JSON-NEXT: "bytes": 2049

# RUN: %mlir-weights split m.mlirbc -o ir.mlir --weights split.safetensors
# RUN: cmp split.safetensors a.safetensors
# RUN: %mlir-weights inspect ir.mlir | FileCheck %s --check-prefix=SPLIT
# SPLIT: 2 tensors, 0 B, 2 with no data

# RUN: %mlir-weights attach ir.mlir b.safetensors -o b.mlir
# RUN: FileCheck %s --check-prefix=ATTACH < b.mlir
# ATTACH: w: "0x040000000050C3470050C347

# RUN: %mlir-weights opt b.mlir --cast=f16 -o b.mlir 2>&1 | FileCheck %s --check-prefix=WARNING
# WARNING: mlir-weights: warning: 'w' stays f32

# The steps run in the order given.
# RUN: %mlir-weights opt m.mlirbc --inline --outline --cast=bf16 | FileCheck %s --check-prefix=ORDER
# ORDER: dense_resource<w> : tensor<2x256xbf16>
# ORDER: dense<1> : tensor<1xi8>

# RUN: %mlir-weights inspect --stats b.mlir | FileCheck %s --check-prefix=STATS
# STATS: w tensor<2x256xf32> 2.0 KiB 1e+05 1e+05 1e+05 0 0 0

# RUN: %mlir-weights inspect --stats bad.safetensors | FileCheck %s --check-prefix=BAD
# BAD: w tensor<4xf32> 16 B 1 3 2 1 1 1 {{.*}} BAD
# BAD-NEXT: 1 tensor, 16 B, 1 with NaN or infinity

# RUN: %mlir-weights convert a.safetensors --dtype bf16 -o a.irpa
# RUN: %mlir-weights diff m.mlirbc a.safetensors
# RUN: not %mlir-weights diff a.safetensors a.irpa > differences
# RUN: not %mlir-weights diff a.safetensors b.safetensors --tolerance 9e4 >> differences
# RUN: %mlir-weights diff a.safetensors b.safetensors --tolerance 1e5
# RUN: not %mlir-weights diff a.safetensors wrong.safetensors >> differences
# RUN: FileCheck %s --check-prefix=DIFF < differences
# DIFF: w tensor<2x256xf32> -> tensor<2x256xbf16> 1 0.00389
# DIFF: w values 1e+05 1
# DIFF: odd\x1b[0m only in a.safetensors

# RUN: %mlir-weights attach ir.mlir renamed.safetensors --convert --rename '^w$=v' \
# RUN:   | FileCheck %s --check-prefix=ATTACH

# Each failure is one line.
# RUN: not %mlir-weights attach ir.mlir wrong.safetensors -o out.mlir 2> errors
# RUN: not %mlir-weights split ir.mlir -o ir.mlir --weights split.safetensors 2>> errors
# RUN: cmp split.safetensors a.safetensors
# RUN: not %mlir-weights inspect absent 2>> errors
# RUN: not %mlir-weights opt a.safetensors 2>> errors
# RUN: not %mlir-weights import a.safetensors --dtype bf17 2>> errors
# RUN: not %mlir-weights split m.mlirbc 2>> errors
# RUN: not %python -m mlir_weights --bindings absent import a.safetensors 2>> errors
# RUN: FileCheck %s --check-prefix=ERROR < errors
# RUN: test ! -e out.mlir
# ERROR: mlir-weights: error: cannot attach the weights: no tensor was given for 'odd\x1b[0m'; 'w' is
# ERROR-NEXT: mlir-weights: error: the module has no data for {{.*}} would lose
# ERROR-NEXT: mlir-weights: error: absent: No such file or directory
# ERROR-NEXT: mlir-weights: error: cannot parse a.safetensors
# ERROR-NEXT: mlir-weights: error: the dtype 'bf17' is not supported
# ERROR-NEXT: mlir-weights: error: the following arguments are required: --weights
# ERROR-NEXT: mlir-weights: error: --bindings absent is not a package
