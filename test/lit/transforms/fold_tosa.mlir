// REQUIRES: tosa && !mlir-19
// RUN: %mlir-weights opt %s --fold --inline | FileCheck %s

// CHECK-LABEL: @main
// CHECK-NEXT: tosa.const{{.*}}dense<[3.000000e+00, 5.000000e+00, 2.000000e+00]> : tensor<3xbf16>
// CHECK-NEXT: return
func.func @main() -> tensor<3xbf16> {
  %w = "tosa.const"() <{values = dense_resource<a> : tensor<3x2xf32>}> : () -> tensor<3x2xf32>
  %six = "tosa.const_shape"() <{values = dense<6> : tensor<1xindex>}> : () -> !tosa.shape<1>
  %one = "tosa.const_shape"() <{values = dense<1> : tensor<1xindex>}> : () -> !tosa.shape<1>
  %three = "tosa.const_shape"() <{values = dense<3> : tensor<1xindex>}> : () -> !tosa.shape<1>
  %0 = "tosa.transpose"(%w) <{perms = array<i32: 1, 0>}> : (tensor<3x2xf32>) -> tensor<2x3xf32>
  %1 = "tosa.reshape"(%0, %six) : (tensor<2x3xf32>, !tosa.shape<1>) -> tensor<6xf32>
  %2 = "tosa.slice"(%1, %one, %three) : (tensor<6xf32>, !tosa.shape<1>, !tosa.shape<1>) -> tensor<3xf32>
  %3 = "tosa.cast"(%2) : (tensor<3xf32>) -> tensor<3xbf16>
  return %3 : tensor<3xbf16>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
