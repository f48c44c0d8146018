GSON ?= /usr/share/java/gson.jar

.PHONY: test-hosts

# Needs CMake, a C++ compiler, a JDK, Gson, Node, Chromium, and micromamba unless ORT_CPP names an ONNX Runtime of yours.
test-hosts: $(READY) $(ORT_CPP) build/onnxruntime-java build/ort-oldest examples/js/node_modules tests/hosts/node_modules
	$(BIN)/pip install --quiet --constraint constraints.txt onnxruntime-genai
	cmake -S examples/cpp -B build/cpp -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$(abspath $(ORT_CPP))"
	cmake --build build/cpp
	javac -Xlint:all -Werror -encoding UTF-8 -cp build/onnxruntime-java/classes:$(GSON) -d build/java examples/java/*.java
	GSON=$(GSON) $(PYTEST) --dist loadgroup tests/hosts

build/onnxruntime-java: | $(ORT_CPP)
	tests/hosts/build-java-binding $(ORT_CPP) $@

build/ort-oldest: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==1.24.3
