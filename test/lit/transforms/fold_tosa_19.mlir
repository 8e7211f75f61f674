// REQUIRES: mlir-19
// RUN: %mlir-weights opt %s --fold --inline | FileCheck %s

// CHECK-LABEL: @main
// CHECK-NEXT: tosa.const{{.*}}dense<[3.000000e+00, 5.000000e+00, 2.000000e+00]> : tensor<3xbf16>
// CHECK-NEXT: return
func.func @main() -> tensor<3xbf16> {
  %w = "tosa.const"() <{value = dense_resource<a> : tensor<3x2xf32>}> : () -> tensor<3x2xf32>
  %order = "tosa.const"() <{value = dense<[1, 0]> : tensor<2xi32>}> : () -> tensor<2xi32>
  %0 = tosa.transpose %w, %order : (tensor<3x2xf32>, tensor<2xi32>) -> tensor<2x3xf32>
  %1 = tosa.reshape %0 {new_shape = array<i64: 6>} : (tensor<2x3xf32>) -> tensor<6xf32>
  %2 = tosa.slice %1 {start = array<i64: 1>, size = array<i64: 3>} : (tensor<6xf32>) -> tensor<3xf32>
  %3 = tosa.cast %2 : (tensor<3xf32>) -> tensor<3xbf16>
  return %3 : tensor<3xbf16>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
