VULKAN := $(abspath build/vulkan)
ON_A_GPU := tests/gpu tests/runtime/runners/test_every_runner.py
SOFTWARE_DRIVER := VK_ICD_FILENAMES=$(VULKAN)/share/vulkan/icd.d/lvp_icd.x86_64.json LD_LIBRARY_PATH=$(VULKAN)/lib \
	ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1
# For the machine's own GPU: make test-webgpu DRIVER=
DRIVER ?= $(SOFTWARE_DRIVER)
WEBGPU_READY := $(VENV)/.webgpu

.PHONY: test-webgpu test-webgpu-real test-cuda

test-webgpu: $(WEBGPU_READY) | $(if $(DRIVER),$(VULKAN))
	$(DRIVER) QWEN_ONNX_TEST_DEVICE=webgpu $(PYTEST) $(ON_A_GPU) --ignore tests/gpu/test_real_weights.py

test-webgpu-real: $(WEBGPU_READY) | $(if $(DRIVER),$(VULKAN))
	$(DRIVER) QWEN_ONNX_TEST_DEVICE=webgpu $(BIN)/pytest tests/gpu/test_real_weights.py

$(WEBGPU_READY): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt onnxruntime-ep-webgpu
	touch $@

$(VULKAN):
	micromamba create --quiet --yes --prefix "$@" --channel conda-forge mesa-lavapipe=26.2.3 libvulkan-loader

# Parity, and then rates. In an environment of its own, since the CPU and GPU builds of ONNX Runtime overwrite each other.
test-cuda:
	nvidia-smi
	$(MAKE) VENV=.venv-cuda .venv-cuda/.ready
	.venv-cuda/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	.venv-cuda/bin/pip install --quiet "onnxruntime-gpu[cuda,cudnn]==1.32.0"
	QWEN_ONNX_TEST_DEVICE=cuda .venv-cuda/bin/pytest $(ON_A_GPU)
	.venv-cuda/bin/export-onnx $(or $(MODEL),HuggingFaceTB/SmolLM2-135M-Instruct) models/cuda.onnx --precision int8
	.venv-cuda/bin/python benchmarks/gpu.py rates models/cuda.onnx cuda
