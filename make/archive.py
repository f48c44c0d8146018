"""Cross-build the library for one platform, and pack it with all that `make library` leaves. make/dist.mk runs this.

python archive.py PLATFORM VERSION
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from folder import CARGO_FLAGS, ROOT, add_header_and_notices, add_onnxruntime

WORK = ROOT / "build/dist"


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


def add_kernels(folder: Path, platform: str) -> None:
    name = "qwen_kernels.dll" if platform == "win_amd64" else "libqwen_kernels.so"
    for file in (name, "LICENSE.zig"):
        shutil.copy(WORK / platform / "kernels" / file, folder)


def fetch_onnxruntime(folder: Path, platform: str) -> None:
    with tempfile.TemporaryDirectory() as site:
        flags = ["--quiet", "--no-deps", "--no-compile", "--only-binary", ":all:", "--platform", platform]
        flags += ["--target", site, "--constraint", ROOT / "constraints.txt"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *flags, "onnxruntime", "onnxruntime-ep-webgpu"], check=True
        )
        add_onnxruntime(folder, Path(site))


def main(platform: str, version: str) -> None:
    target, name = TARGETS[platform], f"qwen_onnx_library-{version}-{platform}"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, name)).mkdir()
        add_library(folder, target)
        add_kernels(folder, platform)
        fetch_onnxruntime(folder, platform)
        add_header_and_notices(folder, target.rust)
        print(shutil.make_archive(ROOT / "dist" / name, "zip" if platform == "win_amd64" else "gztar", scratch, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
