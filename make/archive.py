"""Cross-build the library for one platform, and pack it with all that `make library` leaves. make/dist.mk runs this.

python archive.py PLATFORM VERSION
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CRATE, WORK = ROOT / "runtime/embed", ROOT / "build/dist"
CARGO_FLAGS = ["--quiet", "--locked", "--manifest-path", CRATE / "Cargo.toml"]


class Target(NamedTuple):
    rust: str
    library: str  # the form of a library's file name
    glibc: str = ""


TARGETS = {
    "manylinux_2_28_x86_64": Target("x86_64-unknown-linux-gnu", "lib{}.so", ".2.28"),
    "manylinux_2_28_aarch64": Target("aarch64-unknown-linux-gnu", "lib{}.so", ".2.28"),
    "win_amd64": Target("x86_64-pc-windows-gnullvm", "{}.dll"),
    "macosx_14_0_arm64": Target("aarch64-apple-darwin", "lib{}.dylib"),
}


def add_library(folder: Path, target: Target) -> None:
    command = ["cargo-zigbuild", "rustc", "--release", *CARGO_FLAGS, "--target-dir", WORK / "cargo"]
    command += ["--crate-type", "cdylib"]  # beside an rlib, cargo would skip LTO
    environment, built = dict(os.environ), WORK / "cargo" / target.rust / "release"
    if is_windows := "windows" in target.rust:  # conda-forge has no standard library for it, only the source
        command.append("-Zbuild-std")
        environment["RUSTC_BOOTSTRAP"] = "1"
    if "apple" in target.rust:  # zig ignores a list of exports there, and LTO hides the crates' symbols
        environment["CARGO_PROFILE_RELEASE_LTO"] = "fat"
    subprocess.run([*command, "--target", target.rust + target.glibc], env=environment, check=True)
    shutil.copy(built / target.library.format("qwen_onnx"), folder)
    if is_windows:
        shutil.copy(built / "libqwen_onnx.dll.a", folder / "qwen_onnx.dll.lib")
    for name in ("include/qwen_onnx.h", "qwen_onnx.pc", "qwen_onnx-config.cmake"):
        shutil.copy(CRATE / name, folder)


def add_kernels(folder: Path, platform: str) -> None:
    name = "qwen_kernels.dll" if platform == "win_amd64" else "libqwen_kernels.so"
    shutil.copy(WORK / platform / "kernels" / name, folder)


def add_onnxruntime(folder: Path, platform: str, target: Target) -> None:
    with tempfile.TemporaryDirectory() as site:
        flags = ["--quiet", "--no-deps", "--no-compile", "--only-binary", ":all:", "--platform", platform]
        flags += ["--target", site, "--constraint", ROOT / "constraints.txt"]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, "onnxruntime"], check=True)
        package, name = Path(site, "onnxruntime"), target.library.format("onnxruntime")
        [library] = package.glob(f"capi/{Path(name).stem}.*")  # with its version in its name, off Windows
        shutil.copy(library, folder / name)
        texts = [(package / each).read_bytes() for each in ("LICENSE", "ThirdPartyNotices.txt")]
        (folder / "LICENSE.onnxruntime").write_bytes(b"\n".join(texts))


def add_licences(folder: Path, target: Target) -> None:
    shutil.copy(ROOT / "LICENSE", folder)
    command = ["cargo", "metadata", *CARGO_FLAGS, "--format-version", "1", "--filter-platform", target.rust]
    crates = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["packages"]
    with (folder / "LICENSE.crates").open("wb") as out:
        for crate in crates:
            out.write(f"\n==== {crate['name']} {crate['version']}: {crate['license']}\n\n".encode())
            texts = sorted(Path(crate["manifest_path"]).parent.glob("LICEN[CS]E*"))
            out.writelines(text.read_bytes() for text in texts if text.is_file())


def main(platform: str, version: str) -> None:
    target, name = TARGETS[platform], f"qwen_onnx_library-{version}-{platform}"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, name)).mkdir()
        add_library(folder, target)
        add_kernels(folder, platform)
        add_onnxruntime(folder, platform, target)
        add_licences(folder, target)
        print(shutil.make_archive(ROOT / "dist" / name, "zip" if platform == "win_amd64" else "gztar", scratch, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
