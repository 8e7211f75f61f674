"""Checks the declarations in CApi.h and CApi.def against the `mlir-c` headers."""

import re
import subprocess
import sys

from support import ROOT

SOURCE = """
#include <mlir-c/BuiltinAttributes.h>
#include <mlir-c/BuiltinTypes.h>
#include <mlir-c/Diagnostics.h>
#include <cstddef>
#include <type_traits>

#define MLIR_FUNCTION(result, name, parameters) \\
  static_assert(std::is_same_v<decltype(name), result parameters>, #name);
#include "mlir-weights/Mlir/CApi.def"

#include "mlir-weights/Mlir/CApi.h"
#define SAME_LAYOUT(Type) \\
  static_assert(sizeof(Type) == sizeof(mlir_weights::Type) && \\
                alignof(Type) == alignof(mlir_weights::Type), #Type);
#define SAME_OFFSET(Type, field) \\
  static_assert(offsetof(Type, field) == offsetof(mlir_weights::Type, field));
SAME_OFFSET(MlirStringRef, length) SAME_OFFSET(MlirNamedAttribute, attribute)
SAME_OFFSET(MlirOperationState, location)
SAME_OFFSET(MlirOperationState, enableResultTypeInference)
static_assert(int(MlirWalkPreOrder) == int(mlir_weights::MlirWalkPreOrder));
static_assert(int(MlirWalkResultAdvance) == int(mlir_weights::MlirWalkResultAdvance));
static_assert(std::is_same_v<mlir_weights::MlirDiagnosticHandlerID, MlirDiagnosticHandlerID>);
static_assert(std::is_same_v<MlirDiagnosticHandler, MlirLogicalResult (*)(MlirDiagnostic, void *)>);
static_assert(std::is_same_v<MlirStringCallback, void (*)(MlirStringRef, void *)>);
static_assert(std::is_same_v<MlirOperationWalkCallback, MlirWalkResult (*)(MlirOperation, void *)>);
static_assert(std::is_same_v<decltype(mlirBF16TypeGet), MlirType(MlirContext)>);
"""


def test_declarations_match_mlir_c_headers():
    header = (ROOT / "include/mlir-weights/Mlir/CApi.h").read_text()
    type_names = re.findall(r"^(?:using|struct|enum) (Mlir\w+)", header, re.MULTILINE)
    assert {"MlirAttribute", "MlirLogicalResult", "MlirWalkOrder"} <= set(type_names)
    source = SOURCE + "".join(f"SAME_LAYOUT({name})\n" for name in type_names)
    includes = [f"-I{ROOT}/include", f"-I{sys.prefix}/include"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
