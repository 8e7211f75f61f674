// REQUIRES: stablehlo
// RUN: %mlir-weights opt %s --fold --inline | FileCheck %s

// CHECK-LABEL: @main
// CHECK-NEXT: stablehlo.constant dense<[3.000000e+00, 5.000000e+00, 2.000000e+00]> : tensor<3xbf16>
// CHECK-NEXT: return
func.func @main() -> tensor<3xbf16> {
  %w = stablehlo.constant dense_resource<a> : tensor<3x2xf32>
  %0 = stablehlo.transpose %w, dims = [1, 0] : (tensor<3x2xf32>) -> tensor<2x3xf32>
  %1 = stablehlo.reshape %0 : (tensor<2x3xf32>) -> tensor<6xf32>
  %2 = stablehlo.slice %1 [1:4] : (tensor<6xf32>) -> tensor<3xf32>
  %3 = stablehlo.convert %2 : (tensor<3xf32>) -> tensor<3xbf16>
  return %3 : tensor<3xbf16>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
