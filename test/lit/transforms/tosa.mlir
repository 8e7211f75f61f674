// REQUIRES: tosa && !mlir-19
// RUN: %transform %s inline | FileCheck %s --check-prefix=INLINE
// RUN: %transform %s outline min_bytes=8 | FileCheck %s --check-prefix=OUTLINE
// RUN: %transform %s deduplicate | FileCheck %s --check-prefix=MERGE
// RUN: %transform %s cast dtype=bf16 min_bytes=24 | FileCheck %s --check-prefix=CAST

// INLINE-COUNT-2: dense<[1.000000e+00, 2.000000e+00, 3.000000e+00, 4.000000e+00, 5.000000e+00, 6.000000e+00]>
// INLINE-NOT: dense_resource

// OUTLINE: dense_resource<{{constant0|c}}> : tensor<2xf32>
// OUTLINE: dense<9.000000e+00> : tensor<6xf32>
// OUTLINE: {{constant0|c}}: "0x040000000000E04000000041"

// MERGE-COUNT-2: dense_resource<a> : tensor<6xf32>
// MERGE-NOT: b:

// CAST: %[[W:[a-z0-9_]+]] = {{.*}}dense_resource<a> : tensor<6xbf16>
// CAST: %[[WIDE:.*]] = tosa.cast %[[W]]
// CAST: return %[[WIDE]] : tensor<6xf32>
// CAST: a: "0x02000000803F004040408040A040C040"

func.func @main() -> tensor<6xf32> {
  %a = "tosa.const"() <{values = dense_resource<a> : tensor<6xf32>}> : () -> tensor<6xf32>
  %b = "tosa.const"() <{values = dense_resource<b> : tensor<6xf32>}> : () -> tensor<6xf32>
  %c = "tosa.const"() <{values = dense<[7.0, 8.0]> : tensor<2xf32>}> : () -> tensor<2xf32>
  %splat = "tosa.const"() <{values = dense<9.0> : tensor<6xf32>}> : () -> tensor<6xf32>
  return %a : tensor<6xf32>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000803F0000004000004040000080400000A0400000C040",
      b: "0x040000000000803F0000004000004040000080400000A0400000C040"
    }
  }
#-}
