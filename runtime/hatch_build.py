"""Build runtime/native into the wheel: with the system's compiler, or else with zig's, which pip fetches.

If that cannot be done, the wheel is pure Python and runs on stock kernels. docs/guides/install.md has the variables.
"""

import importlib.resources
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_HERE = Path(__file__).parent
_BACKEND = Path("qwen_runtime/backend")
_ZIG = "ziglang==0.17.1"
_ZIG_TARGETS = {  # by the wheel's platform
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_14_0_arm64": "aarch64-macos.14.0",
}
# Of what zig links into a library. The first is its own, for its compiler runtime.
_ZIG_NOTICES = ("LICENSE", "lib/libcxx/LICENSE.TXT", "lib/libunwind/LICENSE.TXT", "lib/libc/mingw/COPYING")
_PREBUILT_FOR = os.environ.get("QWEN_ONNX_PLATFORM")  # make dist sets it
_IS_REQUIRED = bool(_PREBUILT_FOR) or os.environ.get("QWEN_ONNX_REQUIRE_KERNELS", "") not in ("", "0")


def _has_compiler() -> bool:
    """Not on Windows, where MSVC lacks GNU vector types and GCC misaligns them on the stack."""
    names = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
    for name in names if os.name == "posix" else []:
        with suppress(OSError, subprocess.CalledProcessError):  # macOS has stand-ins that only fail
            subprocess.run([name, "--version"], capture_output=True, check=True)
            return True
    return False


def _zig_platform() -> str | None:
    """What zig is to build for. None if it is not needed, or if CXX asks for another compiler."""
    if _PREBUILT_FOR:
        if _PREBUILT_FOR not in _ZIG_TARGETS:
            raise ValueError(f"QWEN_ONNX_PLATFORM must be one of {', '.join(_ZIG_TARGETS)}")
        return _PREBUILT_FOR
    if _has_compiler() or (os.environ.get("CXX") and os.name == "posix"):
        return None
    if sys.platform == "darwin":
        own = f"macosx_14_0_{platform.machine()}"
    elif platform.libc_ver()[0] == "glibc":
        own = f"manylinux_2_28_{platform.machine()}"
    else:
        own = _own_platform()
    return own if own in _ZIG_TARGETS else None


def _own_platform() -> str:
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


def _compile(folder: Path, zig_platform: str | None) -> Path:
    options = []
    if zig_platform:
        zig = Path(str(importlib.resources.files("ziglang")), "zig.exe" if os.name == "nt" else "zig")
        toolchain = _HERE / "native/cmake/zig.cmake"
        options = [f"-DCMAKE_TOOLCHAIN_FILE={toolchain.as_posix()}", f"-DZIG={zig.as_posix()}"]
        options.append(f"-DZIG_TARGET={_ZIG_TARGETS[zig_platform]}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "LICENSE.zig").write_bytes(b"\n".join((zig.parent / name).read_bytes() for name in _ZIG_NOTICES))
    elif not _has_compiler():
        raise FileNotFoundError("there is no C++ compiler; install GCC or Clang, or correct CXX")
    subprocess.run(["cmake", "-S", _HERE / "native", "-B", folder, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "qwen_kernels"], check=True)
    return folder / ("qwen_kernels.dll" if zig_platform == "win_amd64" else "libqwen_kernels.so")


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        tools = ["cmake>=3.18", "ninja"]
        return [*tools, _ZIG] if _zig_platform() else tools if _has_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Both packages' wheels and the library's archive share one build.
        folder = _HERE.parent / "build/dist" / _PREBUILT_FOR / "kernels" if _PREBUILT_FOR else Path(self._scratch.name)
        zig_platform = _zig_platform()
        try:
            built = _compile(folder, zig_platform)
        except (OSError, subprocess.CalledProcessError) as error:
            if _IS_REQUIRED:
                sys.exit(f"The native kernels are required, and were not built: {error}")
            self.app.display_warning(f"The native kernels were not built, so qwen-onnx will run on stock ones: {error}")
            return
        place = _BACKEND / built.name
        if version == "editable":
            (_HERE / _BACKEND).mkdir(exist_ok=True)
            (_HERE / place).unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(built, _HERE / place)
        else:
            for file in (built, *folder.glob("LICENSE.*")):
                build_data["force_include"][str(file)] = (_BACKEND / file.name).as_posix()
            build_data.update(pure_python=False, tag=f"py3-none-{zig_platform or _own_platform()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
