"""The public surface, and the direction of imports."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import mlir_weights as mw
from mlir_weights import importers, transforms
from mlir_weights.importers import fx, jax, onnx, turbine
from support import ROOT, run_python

PYTHON_LAYERS = "_arrays _hosts _io _ir checkpoints modules transforms importers _cli"
CXX_LAYERS = ["Core", "Mlir", "Bindings", "Arrays", "Hosts", "Attributes"]
PUBLIC_FUNCTIONS = [
    member
    for package in (mw, transforms, fx, jax, onnx, turbine)
    for member in map(vars(package).get, package.__all__)
    if not inspect.isclass(member)
]


def test_export_lists():
    assert " ".join(mw.__all__) == (
        "Statistics Tensor WeightDiff WeightInfo attach compare_weights compute_statistics convert "
        "create_parameter_index dense donatable externalize_weights get_from_ndarray "
        "get_weight_info import_checkpoint install internalize_weights load open_checkpoint "
        "prepare_parameters resource resources save save_checkpoint transfer view weights"
    )
    assert " ".join(transforms.__all__) == (
        "apply_mixed_precision cast deduplicate fold inline legalize_weights outline"
    )
    assert importers.__all__ == ["fx", "jax", "onnx", "turbine"]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__name__)
def test_public_function_has_types_and_a_complete_docstring(function):
    signature, docstring = inspect.signature(function), inspect.getdoc(function)
    for name, parameter in signature.parameters.items():
        assert parameter.annotation is not parameter.empty
        assert re.search(rf"^    {name}: ", docstring.partition("Args:")[2], re.MULTILINE)
    assert ("Returns:" in docstring) == (signature.return_annotation != "None")
    assert "Raises:" in docstring


def test_importing_loads_no_framework_or_host():
    code = """if True:
        import sys, numpy.typing, ml_dtypes
        before = set(sys.modules)
        import mlir_weights.importers, mlir_weights.transforms
        added = {name.split(".")[0] for name in set(sys.modules) - before}
        # Python 3.15 ships this module, but does not list it.
        print(added - sys.stdlib_module_names - {"_missing_stdlib_info"})
    """
    assert subprocess.check_output([sys.executable, "-c", code]) == b"{'mlir_weights'}\n"


def test_python_layers_import_only_earlier_layers():
    layers = PYTHON_LAYERS.split()

    def get_layer(parts):
        # `_attributes.py` is the public API of `_arrays`. Other single files import no layer.
        name = parts[0].removesuffix(".py").replace("_attributes", "_arrays")
        return layers.index(name) if name in layers else 0

    package = ROOT / "python/mlir_weights"
    for path in set(package.rglob("*.py")) - set(package.glob("__*__.py")):
        parts = path.relative_to(package).parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                for name in [node.module] if node.module else [n.name for n in node.names]:
                    imported = [*parts[: -node.level], *name.split(".")]
                    assert get_layer(imported) <= get_layer(parts), (path, name)


def test_cxx_layers_include_only_earlier_layers():
    def get_layer(parts):
        return max((CXX_LAYERS.index(p) for p in parts if p in CXX_LAYERS), default=0)

    paths = [path for pattern in ("*.h", "*.cpp") for path in (ROOT / "lib").rglob(pattern)]
    for path in [*paths, *(ROOT / "include").rglob("*.h")]:
        text, layer = path.read_text(), get_layer(path.relative_to(ROOT).parts)
        assert not re.search(r"import_\(\s*\"mlir_weights|PyImport_(?!GetModuleDict)", text), path
        assert layer >= CXX_LAYERS.index("Bindings") or "nanobind" not in text, path
        for header in re.findall(r'#include "(.*)"', text) if path.name != "Module.cpp" else ():
            assert get_layer(header.split("/")) <= layer, (path, header)


def test_missing_package_error_names_extra(tmp_path):
    code = """
        from mlir_weights.importers import fx, onnx, turbine
        missing = ["torch", "gguf", "onnx", "jax", "iree.turbine", "iree.turbine.aot"]
        sys.modules.update(dict.fromkeys(missing))
        Path("m").write_bytes(b"GGUF")
        for call in (
            lambda: fx.import_program(None),
            lambda: mw.open_checkpoint("m"),
            lambda: onnx.import_model("m"),
            lambda: mw.view(b"").jax(),
            lambda: mw.view(b"").torch(),
            lambda: turbine.export(None),
        ):
            try:
                call()
            except ModuleNotFoundError as error:
                print(re.search(r"mlir-weights\\[(.*)\\]", str(error))[1])
    """
    extras = run_python(code, cwd=tmp_path).split()
    assert extras == ["torch", "gguf", "onnx", "jax", "torch", "turbine"]
