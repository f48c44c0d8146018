PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ORT_CPP ?= build/onnxruntime-cpp
READY := $(VENV)/.ready
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2

# Compiling all of torch and Ray at install takes minutes, so Python caches what it imports instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-install test-hosts test-cuda

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch==2.13.0 --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST) --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(READY)
	.ci/check-install $(BIN)/python

# Needs CMake, a C++ compiler, Node, Chromium, and micromamba unless ORT_CPP names an ONNX Runtime that you have.
test-hosts: $(READY) $(ORT_CPP) build/ort-oldest examples/js/node_modules tests/hosts/node_modules
	$(BIN)/pip install --quiet --constraint constraints.txt onnxruntime-genai
	cmake -S examples/cpp -B build/cpp -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$(abspath $(ORT_CPP))"
	cmake --build build/cpp
	$(PYTEST) --dist loadgroup tests/hosts

build/onnxruntime-cpp:
	micromamba create --quiet --yes --prefix "$(abspath $@)" --channel conda-forge 'onnxruntime-cpp>=1.24,<2[build=*cpu]'

build/ort-oldest: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==1.24.3

%/node_modules: %/package-lock.json
	cd $* && npm ci --no-audit --no-fund
	touch $@

# In an environment of its own, since the CPU and GPU builds of ONNX Runtime overwrite each other.
test-cuda:
	nvidia-smi
	$(MAKE) VENV=.venv-cuda .venv-cuda/.ready
	.venv-cuda/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	.venv-cuda/bin/pip install --quiet "onnxruntime-gpu[cuda,cudnn]==1.32.0"
	.venv-cuda/bin/pytest tests/test_gpu.py
	.venv-cuda/bin/export-onnx $(or $(MODEL),HuggingFaceTB/SmolLM2-135M-Instruct) models/cuda.onnx --device cuda
	.venv-cuda/bin/ort-bench models/cuda.onnx
	.venv-cuda/bin/ort-bench models/cuda.onnx --no-cuda-graph
