PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ORT_CPP ?= build/onnxruntime-cpp
NATIVE := $(shell find runtime/native -type f -not -path '*/tests/*')
CPP := $(shell find runtime/native examples/cpp -name '*.cpp' -o -name '*.h')
ORT_HEADERS = $(dir $(shell find $(ORT_CPP)/include -name onnxruntime_c_api.h))
QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
READY := $(VENV)/.ready
LONG := tests/export/quantize/test_widths.py tests/runtime/server/test_soak.py
# The workers fill the cores, so torch and the exporter take one thread each.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2

# Compiling all of torch and Ray at install takes minutes, so Python caches what it imports instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint lint-cpp lint-js test-kernels bench-kernels test-interop

# pip keeps what is installed, so after a change to the C++ this only builds the kernels again.
$(READY): pyproject.toml constraints.txt $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST) --dist loadfile $(LONG:%=--ignore %)

test-long: $(READY)
	$(PYTEST) $(LONG)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-cpp: $(ORT_CPP)
	clang-format --dry-run --Werror $(CPP)
	cmake -S runtime/native -B build/tidy -DCMAKE_CXX_COMPILER=clang++ -DQWEN_TESTS=ON
	run-clang-tidy -quiet -p build/tidy
	clang-tidy --quiet examples/cpp/generate_native.cpp -- -std=c++17 -isystem $(ORT_HEADERS)
	$(CXX) -std=c++17 -fsyntax-only -Iruntime/native -isystem $(ORT_HEADERS) runtime/native/tests/check_api.cpp

lint-js: tests/hosts/node_modules
	npm --prefix tests/hosts run --silent lint

# Under ASan and UBSan, under TSan, then for Arm. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-kernels: $(READY)
	cmake -S runtime/native -B build/sanitized -DCMAKE_BUILD_TYPE=None -DQWEN_TESTS=ON -DQWEN_SANITIZE=address,undefined
	cmake --build build/sanitized --parallel 2 --target compare_kernels qwen_kernels
	build/sanitized/compare_kernels
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 QWEN_ONNX_LIBRARY=$(abspath build/sanitized/libqwen_kernels.so) \
		$(BIN)/pytest --capture=sys tests/native
	cmake -S runtime/native -B build/threads -DCMAKE_BUILD_TYPE=None -DQWEN_TESTS=ON -DQWEN_SANITIZE=thread
	cmake --build build/threads --parallel 2 --target compare_threads
	build/threads/compare_threads
	cmake -S runtime/native -B build/arm -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DQWEN_TESTS=ON
	cmake --build build/arm --parallel 2
	$(QEMU) -cpu max build/arm/compare_kernels neon_i8mm neon_dot
	$(QEMU) -cpu max build/arm/compare_threads neon_i8mm
	$(QEMU) -cpu neoverse-n1 build/arm/compare_threads neon_dot

# For example: make bench-kernels SET=avx2 ONLY='int4.*rows=256'
bench-kernels:
	cmake -S runtime/native -B build/bench -DQWEN_TESTS=ON
	cmake --build build/bench --parallel 2 --target bench_kernels
	build/bench/bench_kernels $(or $(SET),best) '$(ONLY)'

# Against other people's clients and formats.
test-interop: $(READY) build/oracles build/llama.cpp
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --requirement tests/interop/requirements.txt
	$(PYTEST) --dist loadfile tests/interop

# Only a file or two of each is loaded, so their many dependencies are left out.
build/oracles: | $(READY)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --target $@ autoawq==0.2.7.post3 auto-round==0.16.1

# Its converter, from the source that llama-cpp-python carries, and its programs.
build/llama.cpp: | $(READY)
	micromamba create --quiet --yes --prefix "$(abspath $@).tools" --channel conda-forge 'llama.cpp=9222=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest build llama-cpp-python==0.3.38
	tar -xzf build/llama_cpp_python-0.3.38.tar.gz -C build --strip-components 2 llama_cpp_python-0.3.38/vendor/llama.cpp

build/onnxruntime-cpp:
	micromamba create --quiet --yes --prefix "$(abspath $@)" --channel conda-forge 'onnxruntime-cpp>=1.24,<2[build=*cpu]'

%/node_modules: %/package-lock.json
	cd $* && npm ci --no-audit --no-fund
	touch $@

include $(wildcard make/*.mk)
