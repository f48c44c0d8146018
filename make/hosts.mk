.PHONY: test-hosts

# Needs CMake, a C++ compiler, a JDK, Maven, Node, Chromium, and micromamba unless ORT_CPP names an ONNX Runtime of yours.
test-hosts: $(READY) $(ORT_CPP) build/ort-oldest examples/js/node_modules tests/hosts/node_modules
	$(BIN)/pip install --quiet --constraint constraints.txt onnxruntime-genai
	cmake -S examples/cpp -B build/cpp -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$(abspath $(ORT_CPP))"
	cmake --build build/cpp
	$(MVN) --file examples/java compile dependency:copy-dependencies
	$(PYTEST) --dist loadgroup tests/hosts

build/ort-oldest: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==1.24.3
