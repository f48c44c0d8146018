BINDINGS := runtime/embed/bindings
PACKED := build/bindings
MVN := mvn --quiet --batch-mode
JAVA_FORMAT := build/google-java-format-1.25.2-all-deps.jar
DOTNET_ROOT ?= $(abspath build/dotnet/lib/dotnet)
DOTNET := $(DOTNET_ROOT)/dotnet

export DOTNET_ROOT
export DOTNET_CLI_TELEMETRY_OPTOUT := 1
export DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE := true
export DOTNET_NOLOGO := 1

.PHONY: pack-csharp pack-java pack-node lint-bindings test-bindings

# The binding needs no package, so its own folder is the only source.
pack-csharp: library | $(DOTNET)
	$(DOTNET) pack $(BINDINGS)/csharp --verbosity quiet --disable-build-servers --source $(abspath $(BINDINGS)/csharp) \
		--artifacts-path $(PACKED)/csharp --output $(PACKED) -p:NativeFolder=$(abspath $(LIBRARY))

pack-java: | $(JAVA_FORMAT)
	$(MVN) --file $(BINDINGS)/java package dependency:copy-dependencies -DoutputDirectory=$(abspath $(PACKED))/java
	cp $(BINDINGS)/java/target/*.jar $(PACKED)/java

pack-node: NATIVE_FOLDER = $(PACKED)/node/native/$(shell node --print 'process.platform + "-" + process.arch')
pack-node: library
	mkdir -p $(NATIVE_FOLDER)
	cp LICENSE $(BINDINGS)/node/*.* $(PACKED)/node
	cp $(filter %.so %.dylib %.onnxruntime,$(wildcard $(LIBRARY)/*)) $(NATIVE_FOLDER)
	npm pack --silent --pack-destination $(PACKED) ./$(PACKED)/node

# Packing runs the analyzers of C# and Java, and lint-js covers Node.
lint-bindings: library $(JAVA_FORMAT) | $(DOTNET)
	for folder in $(BINDINGS)/csharp examples/bindings tests/bindings; do \
		$(DOTNET) format whitespace $$folder --folder --verify-no-changes || exit; done
	! gofmt -d $(BINDINGS)/go examples/bindings tests/bindings 2>&1 | grep .
	PKG_CONFIG_PATH=$(abspath $(LIBRARY)) go -C $(BINDINGS)/go vet
	java -jar $(JAVA_FORMAT) --dry-run --set-exit-if-changed $(shell find $(BINDINGS) examples tests -name '*.java')

# Needs Go, pkg-config, a JDK, Maven, Node, and micromamba unless DOTNET_ROOT names a .NET SDK of yours.
test-bindings: $(READY) pack-csharp pack-java pack-node $(PACKED)/smollm2.onnx
	$(PYTEST) --dist loadgroup tests/bindings

$(PACKED)/smollm2.onnx: | $(READY)
	$(BIN)/export-onnx HuggingFaceTB/SmolLM2-135M-Instruct $@ --precision int8 --no-verify

$(JAVA_FORMAT):
	$(MVN) --file $(BINDINGS)/java dependency:copy -DoutputDirectory=$(abspath build) \
		-Dartifact=com.google.googlejavaformat:google-java-format:1.25.2:jar:all-deps

$(abspath build/dotnet/lib/dotnet/dotnet):
	micromamba create --quiet --yes --prefix "$(abspath build/dotnet)" --channel conda-forge 'dotnet-sdk=10.*'
