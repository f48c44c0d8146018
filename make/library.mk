CRATE := runtime/embed
CARGO := cargo --quiet --locked
MANIFEST := --manifest-path $(CRATE)/Cargo.toml
LIBRARY := build/library
SHARED := $(if $(filter Darwin,$(shell uname)),dylib,so)
ONNXRUNTIME_FOLDER = $(shell $(BIN)/python -c 'import importlib.util as u; print(u.find_spec("onnxruntime").submodule_search_locations[0])')

.PHONY: library lint-library test-library

# The kernels and ONNX Runtime are those of the Python install. install(1) replaces a file that may be mapped.
library: $(READY)
	$(CARGO) build --release $(MANIFEST)
	mkdir -p $(LIBRARY)
	install $(CRATE)/target/release/libqwen_onnx.$(SHARED) $(LIBRARY)
	install -s runtime/qwen_runtime/backend/libqwen_kernels.so $(LIBRARY)
	install $(ONNXRUNTIME_FOLDER)/capi/libonnxruntime.*[0-9]* $(LIBRARY)/libonnxruntime.$(SHARED)
	install -m 644 $(ONNXRUNTIME_FOLDER)/LICENSE $(LIBRARY)/LICENSE.onnxruntime
	install -m 644 LICENSE $(CRATE)/include/qwen_onnx.h $(CRATE)/qwen_onnx.pc $(CRATE)/qwen_onnx-config.cmake $(LIBRARY)

lint-library:
	cargo fmt --check $(MANIFEST)
	cargo clippy --quiet --locked --release --all-targets $(MANIFEST) -- --deny warnings
	clang-format --dry-run --Werror $(CRATE)/include/*.h examples/c/*.c tests/library/*.c

# Needs Rust, a C compiler, CMake and pkg-config.
test-library: library build/ort-oldest
	$(CARGO) test --release $(MANIFEST)
	$(PYTEST) --dist loadfile tests/library
