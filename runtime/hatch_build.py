"""Build runtime/native into the wheel. If that cannot be done, the wheel is pure Python and runs on stock kernels."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_HERE = Path(__file__).parent
_LIBRARY = Path("qwen_runtime/backend/libqwen_kernels.so")


def _has_compiler() -> bool:
    names = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    return os.name == "posix" and any(map(shutil.which, names))


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return ["cmake>=3.18", "ninja"] if _has_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = Path(tempfile.mkdtemp())
        if not (_has_compiler() and self._compile()):
            self.app.display_warning("The native kernels were not built, so qwen-onnx will run on stock ones.")
        elif version == "editable":
            (_HERE / _LIBRARY).unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(self._folder / _LIBRARY.name, _HERE / _LIBRARY)
        else:
            build_data["force_include"][str(self._folder / _LIBRARY.name)] = _LIBRARY.as_posix()
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)

    def _compile(self) -> bool:
        try:
            subprocess.run(["cmake", "-S", _HERE / "native", "-B", self._folder, "-G", "Ninja"], check=True)
            subprocess.run(["cmake", "--build", self._folder], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(str(error))
            return False
        return True
