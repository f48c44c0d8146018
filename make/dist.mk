PLATFORMS := manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64 macosx_14_0_arm64
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
DIST := build/dist
DIST_TOOLS := $(DIST)/tools/.ready
WITH_DIST_TOOLS := PATH="$(abspath $(DIST)/tools/bin):$$PATH"

.PHONY: dist wheels archives packages test-dist test-install

# From one Linux machine. Also for one platform: make wheels-win_amd64 archive-win_amd64
dist: wheels archives
	$(MAKE) packages
wheels: $(PLATFORMS:%=wheels-%)
archives: $(PLATFORMS:%=archive-%)

$(DIST_TOOLS):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile build cmake hatchling ninja ziglang==0.17.1
	touch $@

wheels-%: $(DIST_TOOLS)
	for package in runtime .; do \
		QWEN_ONNX_PLATFORM=$* $(WITH_DIST_TOOLS) python -m build --quiet --wheel --no-isolation --outdir dist $$package \
		|| exit; \
	done

# A Rust of its own, with every target.
$(DIST)/rust: | $(DIST_TOOLS)
	$(DIST)/tools/bin/pip install --quiet cargo-zigbuild
	micromamba create --quiet --yes --prefix "$(abspath $@)" --channel conda-forge \
		$(addsuffix =1.94.0,rust rust-src rust-std-aarch64-apple-darwin rust-std-aarch64-unknown-linux-gnu)

archive-%: wheels-% $(DIST)/rust
	PATH="$(abspath $(DIST)/tools/bin):$(abspath $(DIST)/rust/bin):$$PATH" python make/archive.py $* $(VERSION)

# Each binding, with the libraries of all archives in dist/.
packages: $(LANGUAGES:%=package-%)
package-%:
	$(PYTHON) make/packages.py $* dist $(filter %.gz %.zip,$(wildcard dist/qwen_onnx_library-$(VERSION)-*))

# The kernels' own tests, linked with the objects that the wheels hold.
kernel-tests-%: wheels-%
	$(WITH_DIST_TOOLS) cmake -DQWEN_TESTS=ON $(DIST)/$*/kernels
	$(WITH_DIST_TOOLS) cmake --build $(DIST)/$*/kernels

# Needs Debian's llvm, qemu-user, libc6-arm64-cross and wine.
test-dist: $(READY) dist $(PACKED)/smollm2.onnx build/ort-oldest java-dependencies \
		$(addprefix kernel-tests-,$(filter-out macos%,$(PLATFORMS)))
	$(BIN)/pytest tests/packaging
	QWEN_ONNX_PACKAGES=$(abspath dist) $(PYTEST) --dist loadgroup tests/bindings
	cd $(DIST)/manylinux_2_28_x86_64/kernels && ./compare_kernels avx2 && ./compare_threads
	cd $(DIST)/manylinux_2_28_aarch64/kernels && $(QEMU) -cpu max compare_kernels neon_i8mm neon_dot \
		&& $(QEMU) -cpu neoverse-n1 compare_threads neon_dot
	cd $(DIST)/win_amd64/kernels && export WINEPREFIX="$(abspath $(DIST)/wine)" WINEDEBUG=-all \
		&& wine compare_kernels.exe avx2 && wine compare_threads.exe

test-install: $(READY) wheels-manylinux_2_28_x86_64
	.ci/check-install $(BIN)/python dist/qwen_onnx-$(VERSION)-py3-none-manylinux_2_28_x86_64.whl
