module {
  func.func @main(%arg0: !torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.vtensor.literal(dense_resource<w> : tensor<2xf32>) : !torch.vtensor<[2],f32>
    %1 = torch.aten.mul.Tensor %arg0, %0 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
    %int1 = torch.constant.int 1
    %2 = torch.aten.add.Tensor %1, %0, %int1 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2],f32>
    %3 = torch.vtensor.literal(dense_resource<a> : tensor<2xf32>) : !torch.vtensor<[2],f32>
    %int1_0 = torch.constant.int 1
    %4 = torch.aten.add.Tensor %2, %3, %int1_0 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2],f32>
    %5 = torch.vtensor.literal(dense_resource<a> : tensor<2xf32>) : !torch.vtensor<[2],f32>
    %int1_1 = torch.constant.int 1
    %6 = torch.aten.add.Tensor %4, %5, %int1_1 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2],f32>
    %7 = torch.vtensor.literal(dense<5.000000e+00> : tensor<1xf32>) : !torch.vtensor<[1],f32>
    %8 = torch.aten.mul.Tensor %6, %7 : !torch.vtensor<[2],f32>, !torch.vtensor<[1],f32> -> !torch.vtensor<[2],f32>
    return %8 : !torch.vtensor<[2],f32>
  }
} loc("mlir_weights.names={\22tied\22: {\22w\22: [\22tied\22], \22a\22: [\22b\22]}, \22fixed\22: {\22scale\22: \22fca31f1667a6aa1b\22}}")

{-#
  dialect_resources: {
    builtin: {
      w: "0x040000000000803F00000040",
      a: "0x040000000000404000008040"
    }
  }
#-}
