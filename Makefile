# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(shell find include lib python -type f ! -name "*.pyc")
export PIP_ROOT_USER_ACTION := ignore
CXX_FILES := $(shell find include lib test -name '*.cpp' -o -name '*.h')
CLANG ?= clang++
# ninja cannot use the job server of an older make.
TOOLS := MAKEFLAGS= PATH="$(CURDIR)/.venv-build/bin:$$PATH"
COMMA := ,

.PHONY: demo test test-python3.15 test-upstream test-sanitizers test-hosts test-models \
  test-sequences test-exhaustive test-cross test-packages fuzz lint bench clean
.SECONDARY:

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(MODEL)

test: .venv/installed
	for host in iree.compiler torch_mlir jaxlib.mlir; do \
	  .venv/bin/lit -sv -Dhost=$$host test/lit || exit; done
	.venv/bin/pytest -n 2

test-python3.15: .venv-3.15/installed
	.venv-3.15/bin/lit -sv test/lit
	.venv-3.15/bin/pytest -n 2 test/core

test-upstream: .venv-mlir19/installed .venv-mlir22/installed
	.venv-mlir19/bin/lit -sv test/lit
	.venv-mlir19/bin/pytest -n 2 test/core test/upstream
	.venv-mlir22/bin/lit -sv test/lit
	MLIR_WEIGHTS_POSIX_ONLY=1 .venv-mlir22/bin/pytest -n 2 test/core

# coreai-core requires an ml_dtypes that is too old to be the reference for float8.
test-hosts: .venv-litert/installed .venv-coreai/installed
	.venv-litert/bin/pytest -n 2 test/core
	.venv-coreai/bin/pytest -n 2 test/core --ignore test/core/test_overflow.py

# The sanitized build is installed beside a copy of the package, and found first.
build/sanitized/ready: .venv-build/ready $(SOURCES)
	$(call configure,sanitized,-DMLIR_WEIGHTS_SANITIZE=address$(COMMA)undefined)
	$(TOOLS) cmake --build build/sanitized
	rm -rf build/sanitized/site && mkdir build/sanitized/site
	cp -r python/mlir_weights build/sanitized/site
	$(TOOLS) cmake --install build/sanitized --prefix build/sanitized/site
	touch $@

test-sanitizers: .venv/installed build/sanitized/ready
	PYTHONPATH=$(CURDIR)/build/sanitized/site PYTHONMALLOC=malloc \
	  ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 \
	  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	  .venv/bin/pytest -n 2 -m 'not unsanitized' test/core test/frameworks/test_torch.py

test-models: .venv/installed
	PYTHONPATH=examples .venv/bin/python test/models.py $(ONLY)

test-sequences: .venv/installed
	.venv/bin/python test/sequences.py 5000

test-cross: .venv-build/ready
	.venv-build/bin/python -m pip install -q --group=cross
	$(TOOLS) PYTHON=python test/cross/run.sh

test-exhaustive: .venv/installed
	.venv/bin/python test/exhaustive.py

test-packages:
	test/packages.sh

FUZZ_OPTIONS ?= -max_total_time=600 -rss_limit_mb=1024 -timeout=10 -artifact_prefix=build/fuzz/
fuzz: $(addprefix fuzz-,header index irpa gguf torch text bytecode)

fuzz-%: .venv/installed
	.venv/bin/python -m pip install -q --group=fuzz
	.venv/bin/python test/fuzz/fuzz.py $* build/fuzz/$* $(FUZZ_OPTIONS)

fuzz-bytecode: .venv/installed
	.venv/bin/python -m pip install -q --group=fuzz
	.venv/bin/python test/fuzz/fuzz.py bytecode build/fuzz/bytecode
	CXX=$(CLANG) $(call configure,fuzzer,-DMLIR_WEIGHTS_FUZZ=ON \
	  -DMLIR_WEIGHTS_SANITIZE=address$(COMMA)undefined)
	$(TOOLS) cmake --build build/fuzzer
	build/fuzzer/fuzz-bytecode build/fuzz/bytecode $(FUZZ_OPTIONS)

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	find lib -name '*.cpp' | xargs -P 2 -n 1 .venv/bin/clang-tidy --quiet -p build/wheel

bench: .venv/installed
	.venv/bin/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv* build dist

# $(call configure,DIRECTORY,OPTIONS) sets up an optimized build under build/.
configure = $(TOOLS) cmake -S . -B build/$(1) -G Ninja -DCMAKE_CXX_FLAGS=-O1 $(2) \
  -DPython_EXECUTABLE=$(CURDIR)/.venv-build/bin/python \
  -Dnanobind_DIR="$$(.venv-build/bin/python -m nanobind --cmake_dir)" --no-warn-unused-cli

# $(call environment,GROUPS) installs dependency groups of pyproject.toml.
define environment
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	$(@D)/bin/python -m pip install -q --no-compile $(addprefix --group=,$(1))
	touch $@
endef

.venv/ready: pyproject.toml
	$(call environment,test lint bench)

.venv-build/ready: pyproject.toml
	$(call environment,build)

.venv-3.15/ready: override PYTHON := python3.15
.venv-3.15/ready: pyproject.toml
	$(call environment,test-core hosts)

.venv-litert/ready .venv-coreai/ready: .venv-%/ready: pyproject.toml
	$(call environment,test-core $*)

.venv-demo/ready: pyproject.toml
	$(call environment,demo)

.venv-mlir22/ready: pyproject.toml
	$(call environment,test-core mlir22)

.venv-mlir19/ready: pyproject.toml
	test -d $(@D) || micromamba create -qy -p ./$(@D) -c conda-forge \
	  python=3.12 pip mlir-python-bindings=19 mlir=19 llvm-tools=19
	$(call environment,test-core)

# One stable-ABI wheel serves every environment.
build/wheel/ready: .venv-build/ready $(SOURCES)
	rm -rf $(@D)/dist
	$(TOOLS) python -m pip wheel -q --no-build-isolation --no-deps -C build-dir=$(@D) -w $(@D)/dist .
	touch $@

%/installed: %/ready build/wheel/ready
	$*/bin/python -m pip install -q --no-deps --force-reinstall build/wheel/dist/*.whl
	touch $@
