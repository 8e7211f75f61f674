# REQUIRES: stablehlo
# RUN: rm -rf %t && mkdir %t && cd %t && %python %s
from pathlib import Path

import numpy as np

import mlir_weights as mw

matrix = np.arange(512, dtype=np.float32).reshape(16, 32)
mw.save_checkpoint({"constant0": matrix + 1}, "other.safetensors")
Path("dump.mlir").write_text(f"""
func.func @main(%x: tensor<1x32xf32>) -> tensor<1x16xf32> {{
  %w = stablehlo.constant dense<{matrix.tolist()}> : tensor<16x32xf32>
  %t = stablehlo.transpose %w, dims = [1, 0] : (tensor<16x32xf32>) -> tensor<32x16xf32>
  %0 = stablehlo.dot %x, %t : (tensor<1x32xf32>, tensor<32x16xf32>) -> tensor<1x16xf32>
  return %0 : tensor<1x16xf32>
}}""")

# Weights that are dense<> are listed, and are split out.
# RUN: %mlir-weights inspect dump.mlir | FileCheck %s --check-prefix=DENSE
# DENSE: constant0 tensor<16x32xf32> 2.0 KiB inline
# RUN: %mlir-weights split dump.mlir -o ir.mlir --weights w.safetensors
# RUN: %mlir-weights diff dump.mlir w.safetensors

# RUN: %mlir-weights opt ir.mlir --fold --mixed-precision -o mixed.mlirbc
# RUN: %mlir-weights externalize mixed.mlirbc --to arguments -o external.mlir
# RUN: FileCheck %s --check-prefix=EXTERNAL < external.mlir
# EXTERNAL: @main(%arg0: tensor<32x16xbf16> {mlir_weights.name = "constant0.folded"}, %arg1
# EXTERNAL-NEXT: stablehlo.convert %arg1
# EXTERNAL-NEXT: stablehlo.dot {{.*}} (tensor<1x32xbf16>, tensor<32x16xbf16>) -> tensor<1x16xf32>

# RUN: %mlir-weights inspect external.mlir | FileCheck %s --check-prefix=STEPS
# STEPS: constant0.folded tensor<32x16xbf16> no data argument; from constant0 transpose(1,0) cast(bf16)
# RUN: %mlir-weights inspect --json external.mlir | FileCheck %s --check-prefix=JSON
# JSON: "argument": 1
# JSON: "step_count": 2

# RUN: %mlir-weights parameters external.mlir other.safetensors -o p.irpa
# RUN: %mlir-weights inspect --stats p.irpa | FileCheck %s --check-prefix=PARAMETERS
# PARAMETERS: constant0.folded tensor<32x16xbf16> 1.0 KiB 1 512
