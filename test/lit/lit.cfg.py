# ruff: noqa: F821 - lit provides `config`.
import os
import sys
from pathlib import Path

import lit.formats

test_directory = Path(__file__).resolve().parent
sys.path.insert(0, str(test_directory.parent))
from support import HOSTS  # noqa: E402

# One run tests one host: `lit -Dhost=torch_mlir`.
host = lit_config.params.get("host", HOSTS[0])
config.name = f"mlir-weights[{host}]"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".py", ".test"]
config.excludes = ["lit.cfg.py"]
config.test_source_root = str(test_directory)
config.test_exec_root = str(test_directory.parent.parent / "build/lit" / host)

# Each feature is a dialect that the host has, or a tool beside it.
config.available_features = {
    "iree.compiler": {"linalg", "ml_program", "stablehlo", "tosa", "torch", "util", "opt"},
    "torch_mlir": {"linalg", "ml_program", "stablehlo", "tosa", "torch"},
    "jaxlib.mlir": {"stablehlo"},
    "mlir": {"linalg", "ml_program", "tosa"},
}[host]
if host in ("iree.compiler", "jaxlib.mlir"):
    config.available_features.add("transient-scope")
tools = Path(sys.prefix)
if (tools / "libexec/llvm/FileCheck").exists():
    config.available_features |= {"mlir-19", "opt"}
else:
    config.substitutions.append((r"\bFileCheck\b", "filecheck"))

directories = [tools / "libexec/llvm", tools / "bin", os.environ["PATH"]]
config.environment["PATH"] = os.pathsep.join(map(str, directories))
config.environment["PYTHONPATH"] = os.pathsep.join(
    [str(test_directory.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
)
config.substitutions += [
    ("%transform", f"%python {test_directory.parent}/transform.py %host"),
    ("%python", sys.executable),
    ("%host", host),
    ("%opt", "mlir-opt" if host == "mlir" else "iree-opt"),
    ("%mlir-weights", f"{sys.executable} -m mlir_weights --bindings {host}"),
]
