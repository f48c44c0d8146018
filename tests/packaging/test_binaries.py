"""What the binaries in dist/ export and need, as LLVM's tools read them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GLIBC = r"lib(c|m|dl|pthread|rt|util)\.so\.\d|ld-linux.*"
PLATFORMS = {  # the format, and the libraries that every such system has
    "manylinux_2_28_x86_64": ("elf64-x86-64", GLIBC),
    "manylinux_2_28_aarch64": ("elf64-littleaarch64", GLIBC),
    "win_amd64": (
        "COFF-x86-64",
        r"(?i)(api-ms-win-.*|kernel32|ntdll|advapi32|bcrypt(primitives)?|ws2_32|userenv)\.dll",
    ),
    "macosx_14_0_arm64": ("Mach-O arm64", r"/usr/lib/lib(System\.B|iconv\.2|charset\.1)\.dylib|@rpath/libqwen_.*"),
}
# zig's linker for macOS takes no list of exports, so these stay: its runtime's, Rust's and llguidance's.
LEFT_ON_MACOS = r"__is(OS|Platform)VersionAtLeast|rust_eh_personality|_ZN3std9panicking11EMPTY_PANIC\w+|llg_.*"
KERNELS = {"RegisterCustomOps", "QwenInstructionSet", "QwenResize"}
LIBRARY = set(re.findall(r"\b(qwen_\w+)\(.*\);", (ROOT / "runtime/embed/include/qwen_onnx.h").read_text()))


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def exports_of(file, platform):
    if platform == "win_amd64":
        return set(re.findall(r"Name: (\S+)", output_of("llvm-readobj", "--coff-exports", file)))
    table = "--extern-only" if "macos" in platform else "--dynamic"
    names = output_of("llvm-nm", table, "--defined-only", "--just-symbol-name", file).split()
    return {name.removeprefix("_") for name in names} - {"_mh_dylib_header", "__dso_handle"}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("package", "name", "exports"),
    [
        ("qwen_onnx", "qwen_kernels", KERNELS),
        ("qwen_onnx_runtime", "qwen_kernels", KERNELS),
        ("qwen_onnx_library", "qwen_kernels", KERNELS),
        ("qwen_onnx_library", "qwen_onnx", LIBRARY),
    ],
)
def test_a_binary_exports_its_interface_and_needs_only_the_system(tmp_path, platform, package, name, exports):
    [archive] = ROOT.glob(f"dist/{package}-*-{platform}.*")
    shutil.unpack_archive(archive, tmp_path, "zip" if archive.suffix == ".whl" else None)
    [file] = [path for path in tmp_path.rglob(f"*{name}.*") if path.suffix in (".so", ".dll", ".dylib")]
    found = exports_of(file, platform)
    if "macos" in platform:
        trie = output_of("llvm-objdump", "--macho", "--exports-trie", file)
        found -= set(re.findall(r" _(_Z[nd]\w+) \[weak_def\]", trie))  # new and delete, which C++ lets a host replace
        found = {each for each in found if not re.fullmatch(LEFT_ON_MACOS, each)}
    assert found == exports
    kind, system = PLATFORMS[platform]
    header, _, needed = output_of("llvm-readobj", "--needed-libs", file).partition("NeededLibraries [")
    assert f"Format: {kind}" in header
    assert [each for each in needed.split()[:-1] if not re.fullmatch(system, each)] == []
    if "linux" in platform:
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", output_of("llvm-readobj", "--version-info", file)))) <= 28
    if "macos" in platform:  # Apple's processors run no unsigned code
        assert "LC_CODE_SIGNATURE" in output_of("llvm-objdump", "--macho", "--private-headers", file)
