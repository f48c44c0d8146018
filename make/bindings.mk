BINDINGS := runtime/embed/bindings
PACKED := build/bindings
MVN := mvn --quiet --batch-mode
JAVA_FORMAT := build/google-java-format-1.25.2-all-deps.jar
DOTNET_ROOT ?= $(abspath build/dotnet/lib/dotnet)
DOTNET := $(DOTNET_ROOT)/dotnet
LANGUAGES := csharp go java node
# Where the Go module is to be pushed, which is also its name.
GO_MODULE ?= example.invalid/qwenonnx.git

export DOTNET_ROOT GO_MODULE
export DOTNET_CLI_TELEMETRY_OPTOUT := 1
export DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE := true
export DOTNET_NOLOGO := 1

.PHONY: $(LANGUAGES:%=pack-%) java-dependencies lint-bindings test-bindings

# For this system alone. `make dist` packs for all.
pack-csharp pack-go pack-node: pack-%: library
	$(BIN)/python make/packages.py $* $(PACKED) $(LIBRARY)

pack-csharp package-csharp: | $(DOTNET)

pack-java: library java-dependencies
	$(BIN)/python make/packages.py java $(PACKED)/java $(LIBRARY)

java-dependencies:
	$(MVN) --file $(BINDINGS)/java dependency:copy-dependencies -DoutputDirectory=$(abspath $(PACKED))/java

# Packing runs the analyzers of C# and Java, and lint-js covers Node.
lint-bindings: $(JAVA_FORMAT) | $(DOTNET)
	for folder in $(BINDINGS)/csharp examples/bindings tests/bindings; do \
		$(DOTNET) format whitespace $$folder --folder --verify-no-changes || exit; done
	! gofmt -d $(BINDINGS)/go examples/bindings tests/bindings 2>&1 | grep .
	go -C $(BINDINGS)/go vet && GOOS=windows go -C $(BINDINGS)/go vet
	java -jar $(JAVA_FORMAT) --dry-run --set-exit-if-changed $(shell find $(BINDINGS) examples tests -name '*.java')

# Needs Go, git, a JDK, Maven, Node, and micromamba unless DOTNET_ROOT names a .NET SDK of yours.
test-bindings: $(READY) $(LANGUAGES:%=pack-%) $(PACKED)/smollm2.onnx build/ort-oldest
	$(PYTEST) --dist loadgroup tests/bindings

$(PACKED)/smollm2.onnx: | $(READY)
	$(BIN)/export-onnx HuggingFaceTB/SmolLM2-135M-Instruct $@ --precision int8 --no-verify

$(JAVA_FORMAT):
	$(MVN) --file $(BINDINGS)/java dependency:copy -DoutputDirectory=$(abspath build) \
		-Dartifact=com.google.googlejavaformat:google-java-format:1.25.2:jar:all-deps

$(abspath build/dotnet/lib/dotnet/dotnet):
	micromamba create --quiet --yes --prefix "$(abspath build/dotnet)" --channel conda-forge 'dotnet-sdk=10.*'
