"""What lies beside the library wherever it is shipped: ONNX Runtime, the header, and the notices of all of it.

python folder.py FOLDER      # for this system, from this Python's packages; make/library.mk runs this
"""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CRATE = ROOT / "runtime/embed"
CARGO_FLAGS = ["--quiet", "--locked", "--features", "big-integers", "--manifest-path", CRATE / "Cargo.toml"]
NOTICE = re.compile("LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|UNLICENSE", re.IGNORECASE)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, encoding="utf-8").stdout


def add_onnxruntime(folder: Path, site: Path) -> None:
    """With its provider for WebGPU."""
    [runtime] = [file for file in site.glob("onnxruntime/capi/*onnxruntime.*") if file.suffix != ".py"]
    provider = [file for file in site.glob("onnxruntime_ep_webgpu/*") if file.suffix in (".so", ".dylib", ".dll")]
    for file in (runtime, *provider):
        target = folder / re.sub(r"\.\d+", "", file.name)  # without its version
        target.unlink(missing_ok=True)  # a running process may have it mapped
        shutil.copy(file, target)
    notices = {
        "onnxruntime": [site / "onnxruntime" / name for name in ("LICENSE", "ThirdPartyNotices.txt")],
        "webgpu": sorted(site.glob("onnxruntime_ep_webgpu-*.dist-info/licenses/*")),
    }
    for name, files in notices.items():
        (folder / f"LICENSE.{name}").write_bytes(b"\n".join(file.read_bytes() for file in files))


def add_header_and_notices(folder: Path, rust_target: str) -> None:
    for file in (ROOT / "LICENSE", CRATE / "include/qwen_onnx.h", *CRATE.glob("qwen_onnx[.-]*")):
        shutil.copy(file, folder)
    sysroot = Path(output_of("rustc", "--print", "sysroot").strip())
    shutil.copy(sysroot / "share/doc/rust/COPYRIGHT-library.html", folder / "LICENSE.rust.html")
    listing = output_of("cargo", "metadata", *CARGO_FLAGS, "--format-version", "1", "--filter-platform", rust_target)
    with (folder / "LICENSE.crates").open("wb") as out:
        for crate in filter(lambda crate: crate["source"], json.loads(listing)["packages"]):
            files = Path(crate["manifest_path"]).parent.rglob("*")
            if not (texts := sorted(file for file in files if file.is_file() and NOTICE.match(file.name))):
                sys.exit(f"The crate {crate['name']} holds no notice to ship.")
            out.write(f"\n==== {crate['name']} {crate['version']}: {crate['license']}\n\n".encode())
            out.writelines(text.read_bytes() for text in texts if text.suffix != ".rs")


if __name__ == "__main__":
    add_onnxruntime(Path(sys.argv[1]), Path(sysconfig.get_path("platlib")))
    add_header_and_notices(Path(sys.argv[1]), output_of("rustc", "--print", "host-tuple").strip())
