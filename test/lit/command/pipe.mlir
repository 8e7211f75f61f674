// REQUIRES: opt
// RUN: %opt %s --emit-bytecode | %mlir-weights opt --inline --emit-bytecode \
// RUN:   | %opt --canonicalize | FileCheck %s

// Once the constant is inline, MLIR's own folder can read it.
// CHECK: arith.constant dense<[2.000000e+00, 4.000000e+00, 6.000000e+00,
// CHECK-NEXT: return
func.func @main() -> tensor<6xf32> {
  %w = arith.constant dense_resource<a> : tensor<6xf32>
  %0 = arith.addf %w, %w : tensor<6xf32>
  return %0 : tensor<6xf32>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
