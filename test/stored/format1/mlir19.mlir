module attributes {mlir_weights.names = loc("mlir_weights.names={\22tied\22: {\22a\22: [\22b\22]}, \22fixed\22: {}}")} {
  ml_program.global public @a(dense_resource<a> : tensor<2xf32>) : tensor<2xf32>
  ml_program.global public @b(dense_resource<a> : tensor<2xf32>) : tensor<2xf32>
  ml_program.global public @"odd name"(dense_resource<_$odd$20name> : tensor<2xi8>) : tensor<2xi8>
}

{-#
  dialect_resources: {
    builtin: {
      a: "0x040000000000404000008040",
      _$odd$20name: "0x010000000102"
    }
  }
#-}
