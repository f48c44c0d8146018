name: Test and release

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  SMALL_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct

jobs:
  suite:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint test test-long

  build:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        platform: [manylinux_2_28_x86_64, manylinux_2_28_aarch64, win_amd64, macosx_14_0_arm64]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels-${{ matrix.platform }} archive-${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: manylinux_2_28_x86_64, runner: ubuntu-24.04 }
          - { platform: manylinux_2_28_aarch64, runner: ubuntu-24.04-arm }
          - { platform: win_amd64, runner: windows-2025 }
          - { platform: macosx_14_0_arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist
      - name: Install the wheel
        run: pip install --constraint constraints.txt "$(echo dist/qwen_onnx-*.whl)[dev]"
      - name: From a hub id to an answer
        run: ort-generate "$SMALL_MODEL" --kernels native --prompt Hello --max-new-tokens 16
      - run: python tests/packaging/smoke.py "$SMALL_MODEL"
      - name: The operators against torch
        run: pytest tests/native
      - name: The library's archive
        run: python tests/packaging/smoke_library.py dist/qwen_onnx_library-* "$(echo ~/.cache/qwen-onnx/*/*/int8.onnx)"
      - name: Build from source
        run: pip wheel --no-deps --wheel-dir build/source ./runtime
        env:
          QWEN_ONNX_REQUIRE_KERNELS: "1"

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [suite, test]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
          path: dist
      - name: The bindings, with every system's library
        run: make package-csharp package-java package-node
        env:
          NPM_FROM: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
