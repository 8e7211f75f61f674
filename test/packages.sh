#!/usr/bin/env bash
# Installs the committed tree into empty environments outside the checkout, and runs the demo.
# One wheel file goes to each of PYTHONS; the source archive and git go to the last of them.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
git clone -q "$root" source

python3 -m venv builder
builder/bin/pip install -q build
builder/bin/python -m build -o dist source >build.log 2>&1 || { cat build.log; exit 1; }
wheel=$(echo "$PWD"/dist/*-cp312-abi3-*.whl)
test "$(stat -c %s "$wheel")" -lt 2000000
builder/bin/python -m zipfile -e "$wheel" unpacked
test -f unpacked/mlir_weights/py.typed -a -f unpacked/mlir_weights/_native/__init__.pyi
if readelf -d unpacked/mlir_weights/_native.abi3.so | grep -Ei 'NEEDED.*(mlir|llvm|iree)'; then
  exit 1
fi

run_demo() {
  rm -rf user
  "$1" -m venv user
  user/bin/pip install -q --no-compile "mlir-weights[iree] @ $2"
  user/bin/python source/examples/demo.py
  user/bin/mlir-weights --help >/dev/null
  echo "ok: $("$1" -V), ${2##*/}"
}

for python in ${PYTHONS:-python3}; do
  run_demo "$python" "file://$wheel"
done
run_demo "$python" "file://$(echo "$PWD"/dist/*.tar.gz)"
run_demo "$python" "git+file://localhost$root"
echo "the wheel has $(stat -c %s "$wheel") bytes"
