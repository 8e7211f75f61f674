// REQUIRES: linalg
// RUN: %mlir-weights opt %s --fold --inline | FileCheck %s

// CHECK-LABEL: @transpose
// CHECK-NEXT: arith.constant dense<{{.}}[1.000000e+00, 3.000000e+00, 5.000000e+00], [2.000000e+00, 4.000000e+00, 6.000000e+00]]>
// CHECK-NEXT: return
func.func @transpose() -> tensor<2x3xf32> {
  %w = arith.constant dense_resource<a> : tensor<3x2xf32>
  %out = tensor.empty() : tensor<2x3xf32>
  %0 = linalg.transpose ins(%w : tensor<3x2xf32>) outs(%out : tensor<2x3xf32>) permutation = [1, 0]
  return %0 : tensor<2x3xf32>
}

// CHECK-LABEL: @chain
// CHECK-NEXT: arith.constant dense<[4.000000e+00, 6.000000e+00]> : tensor<2xbf16>
// CHECK-NEXT: return
func.func @chain() -> tensor<2xbf16> {
  %w = arith.constant dense_resource<b> : tensor<6xf32>
  %0 = tensor.expand_shape %w [[0, 1]] output_shape [2, 3] : tensor<6xf32> into tensor<2x3xf32>
  %1 = tensor.extract_slice %0[1, 0] [1, 2] [1, 2] : tensor<2x3xf32> to tensor<2xf32>
  %2 = arith.truncf %1 : tensor<2xf32> to tensor<2xbf16>
  return %2 : tensor<2xbf16>
}

// A widening moves to the end, and the weight stays narrow.
// CHECK-LABEL: @widening
// CHECK-NEXT: arith.constant {{.*}} : tensor<6xf32>
// CHECK-NEXT: arith.extf {{.*}} to tensor<6xf64>
// CHECK-NEXT: return
func.func @widening() -> tensor<6xf64> {
  %w = arith.constant dense_resource<c> : tensor<2x3xf32>
  %0 = arith.extf %w : tensor<2x3xf32> to tensor<2x3xf64>
  %1 = tensor.collapse_shape %0 [[0, 1]] : tensor<2x3xf64> into tensor<6xf64>
  return %1 : tensor<6xf64>
}

// CHECK-LABEL: @other_users
// CHECK: arith.truncf
func.func @other_users() -> (tensor<6xf32>, tensor<6xf16>) {
  %w = arith.constant dense_resource<d> : tensor<6xf32>
  %0 = arith.truncf %w : tensor<6xf32> to tensor<6xf16>
  return %w, %0 : tensor<6xf32>, tensor<6xf16>
}

// CHECK-LABEL: @dynamic_slice
// CHECK: tensor.extract_slice
func.func @dynamic_slice(%i: index) -> tensor<2xf32> {
  %w = arith.constant dense_resource<e> : tensor<6xf32>
  %0 = tensor.extract_slice %w[%i] [2] [1] : tensor<6xf32> to tensor<2xf32>
  return %0 : tensor<2xf32>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040",
      b: "0x040000000000803F0000004000004040000080400000A0400000C040",
      c: "0x040000000000803F0000004000004040000080400000A0400000C040",
      d: "0x040000000000803F0000004000004040000080400000A0400000C040",
      e: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
