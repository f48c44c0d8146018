CRATE := runtime/embed
CARGO := cargo --quiet --locked
MANIFEST := --manifest-path $(CRATE)/Cargo.toml
RELEASE := --release --features big-integers $(MANIFEST)
LIBRARY := build/library
SHARED := $(if $(filter Darwin,$(shell uname)),dylib,so)

.PHONY: library lint-library test-library

# The kernels and ONNX Runtime are those of the Python install. install(1) replaces a file that may be mapped.
library: $(WEBGPU_READY)
	$(CARGO) build $(RELEASE)
	mkdir -p $(LIBRARY)
	install $(CRATE)/target/release/libqwen_onnx.$(SHARED) $(LIBRARY)
	install -s runtime/qwen_runtime/backend/libqwen_kernels.so $(LIBRARY)
	$(BIN)/python make/folder.py $(LIBRARY)

lint-library:
	cargo fmt --check $(MANIFEST)
	cargo clippy --quiet --locked --all-targets $(RELEASE) -- --deny warnings
	clang-format --dry-run --Werror $(CRATE)/include/*.h examples/c/*.c tests/library/*.c

# Needs Rust, a C compiler, CMake and pkg-config.
test-library: library build/ort-oldest | $(if $(DRIVER),$(VULKAN))
	$(CARGO) test $(RELEASE)
	$(DRIVER) QWEN_ONNX_TEST_DEVICE=webgpu $(PYTEST) --dist loadfile tests/library
