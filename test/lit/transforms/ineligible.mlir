// REQUIRES: ml_program, linalg
// RUN: %transform %s inline | FileCheck %s
// RUN: %transform %s outline min_bytes=0 | FileCheck %s
// RUN: %transform %s deduplicate | FileCheck %s
// RUN: %transform %s cast dtype=bf16 min_bytes=0 | FileCheck %s
// RUN: %transform %s fold | FileCheck %s

// CHECK: mutable @state(dense_resource<a> : tensor<6xf32>)
ml_program.global private mutable @state(dense_resource<a> : tensor<6xf32>) : tensor<6xf32>

func.func @main(%x: tensor<6xf32>) -> (tensor<6xf32>, tensor<2x3xf32>) {
  // CHECK: {value = dense_resource<b> : tensor<6xf32>}
  "unknown.constant"() {value = dense_resource<b> : tensor<6xf32>} : () -> ()
  // CHECK: arith.constant dense<[2, 3]> : tensor<2xi32>
  %shape = arith.constant dense<[2, 3]> : tensor<2xi32>
  %0 = tensor.reshape %x(%shape) : (tensor<6xf32>, tensor<2xi32>) -> tensor<2x3xf32>
  return %x, %0 : tensor<6xf32>, tensor<2x3xf32>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040",
      b: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
