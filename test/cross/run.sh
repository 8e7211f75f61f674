#!/usr/bin/env bash
# Checks the platforms that an x86-64 Linux machine cannot run natively.
# Usage: run.sh [aarch64] [macos]. The default is both.
#   aarch64 needs cmake, ninja, g++-aarch64-linux-gnu and qemu-user.
#   macos needs the Python packages ziglang and nanobind, in $PYTHON.
set -euo pipefail
cd "$(dirname "$0")/../.."
PYTHON=${PYTHON:-python3}
output_directory=build/cross
mkdir -p $output_directory

build_digests() {
  local directory=$output_directory/$1
  shift
  cmake -S test/cross -B "$directory" -G Ninja -DCMAKE_BUILD_TYPE=Release "$@" >/dev/null
  cmake --build "$directory" --parallel "$(nproc)" -- --quiet
}

check_aarch64() {
  build_digests x86_64
  build_digests aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
  $output_directory/x86_64/kernel-digests baseline >$output_directory/x86_64.txt
  qemu-aarch64 -L /usr/aarch64-linux-gnu $output_directory/aarch64/kernel-digests baseline \
    >$output_directory/aarch64.txt
  diff $output_directory/x86_64.txt $output_directory/aarch64.txt
  echo "Linux aarch64: $(wc -l <$output_directory/aarch64.txt) results equal those of x86-64"
}

check_macos() {
  local nanobind_directory python_directory
  nanobind_directory=$("$PYTHON" -m nanobind --include_dir)
  python_directory=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  find lib -type d -exec mkdir -p $output_directory/macos/{} \;
  find lib -name '*.cpp' | xargs -P "$(nproc)" -I {} \
    "$PYTHON" -m ziglang c++ -target aarch64-macos.13.0 -std=c++17 -O1 -Wall -Wextra -Werror \
    -Wno-nullability-completeness -fopenmp-simd -Wno-pass-failed \
    -DPy_LIMITED_API=0x030C0000 -DKERNELS_NAME=baseline -DKERNELS_WIDTH=16 \
    -Iinclude -Ilib/Bindings -isystem "$nanobind_directory" -isystem "$python_directory" \
    -c {} -o $output_directory/macos/{}.o
  echo "macOS arm64: $(find lib -name '*.cpp' | wc -l) files compiled"
}

[ $# -gt 0 ] || set -- aarch64 macos
for platform; do "check_$platform"; done
