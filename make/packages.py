"""Pack a binding with the library of each system. make/bindings.mk runs this.

python packages.py LANGUAGE OUT LIBRARY...      # each library is an archive of `make dist`, or this system's folder
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from folder import CRATE, ROOT

BINDINGS = CRATE / "bindings"
VERSION = json.loads((BINDINGS / "node/package.json").read_text())["version"]


class System(NamedTuple):
    csharp: str
    go: str
    java: str
    node: str


SYSTEMS = {
    "manylinux_2_28_x86_64": System("linux-x64", "linux_amd64", "linux-x86-64", "linux-x64"),
    "manylinux_2_28_aarch64": System("linux-arm64", "linux_arm64", "linux-aarch64", "linux-arm64"),
    "win_amd64": System("win-x64", "windows_amd64", "win32-x86-64", "win32-x64"),
    "macosx_14_0_arm64": System("osx-arm64", "darwin_arm64", "darwin-aarch64", "darwin-arm64"),
}
GO_FILE = """//go:build !qwenonnx_external

package qwenonnx

import "embed"

//go:embed native/{system}
var files embed.FS

func init() {{ packed, packedHash = files, "{hash}" }}
"""

Libraries = dict[System, list[Path]]


def run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def copy(files: list[Path], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)
    return folder


def hash_of(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def csharp(libraries: Libraries, work: Path, out: Path) -> None:
    """All packages' native files share a folder in the product, so ours take names of their own."""
    for system, files in libraries.items():
        for file in list(copy(files, work / "runtimes" / system.csharp / "native").iterdir()):
            name = file.name.replace("onnxruntime.", "qwen_onnxruntime.").replace("LICENSE", "qwen_onnx.LICENSE")
            file.rename(file.with_name(name))
    flags = ["--verbosity", "quiet", "--disable-build-servers", "--artifacts-path", work / "artifacts", "--output", out]
    flags += ["--source", BINDINGS / "csharp", f"-p:Runtimes={work / 'runtimes'}"]  # it needs no other package
    run(Path(os.environ["DOTNET_ROOT"], "dotnet"), "pack", BINDINGS / "csharp", *flags)


def go(libraries: Libraries, work: Path, out: Path) -> None:
    """A git repository, to be pushed to the address that the module is named by."""
    module = copy([ROOT / "LICENSE", *(BINDINGS / "go").iterdir()], work / "module")
    for system, files in libraries.items():
        copy(files, module / "native" / system.go)
        (module / f"packed_{system.go}.go").write_text(GO_FILE.format(system=system.go, hash=hash_of(files)))
    run("go", "mod", "edit", "-module", os.environ["GO_MODULE"], cwd=module)
    author = ["-c", "user.name=qwen-onnx", "-c", "user.email=", "-c", "core.autocrlf=false"]
    for step in (["init", "-qb", "main"], ["add", "-f", "."], ["commit", "-qm", VERSION], ["tag", f"v{VERSION}"]):
        run("git", *author, *step, cwd=module)
    shutil.rmtree(out / "qwenonnx.git", ignore_errors=True)
    run("git", "clone", "--quiet", "--bare", module, out / "qwenonnx.git")


def java(libraries: Libraries, work: Path, out: Path) -> None:
    run("mvn", "--quiet", "--batch-mode", "--file", BINDINGS / "java", "package")
    with zipfile.ZipFile(
        shutil.copy(BINDINGS / f"java/target/qwen-onnx-{VERSION}.jar", out), "a", zipfile.ZIP_DEFLATED
    ) as jar:
        jar.write(ROOT / "LICENSE", "META-INF/LICENSE")
        for system, files in libraries.items():
            folder = f"qwenonnx/native/{system.java}"
            jar.writestr(f"{folder}/index", "\n".join([hash_of(files), *(file.name for file in files)]))
            for file in files:
                jar.write(file, f"{folder}/{file.name}")


def node(libraries: Libraries, work: Path, out: Path) -> None:
    """A system's package is named by where it lies, so that npm asks no registry for a name that we do not own."""
    main = copy([ROOT / "LICENSE", *(BINDINGS / "node").glob("*.*")], work / "main")
    manifest, source = json.loads((main / "package.json").read_text()), os.environ.get("NPM_FROM") or f"file:{out}"
    manifest["optionalDependencies"] = needs = {}
    for system, files in libraries.items():
        name, (kernel, processor) = f"qwen-onnx-{system.node}", system.node.split("-")
        own = {
            "name": name,
            "version": VERSION,
            "license": "SEE LICENSE IN LICENSE",
            "os": [kernel],
            "cpu": [processor],
        }
        (copy(files, folder := main / "node_modules" / name) / "package.json").write_text(json.dumps(own, indent=2))
        if len(libraries) == 1:
            needs[name], manifest["bundleDependencies"] = VERSION, [name]
        else:
            needs[name] = VERSION if source == "registry" else f"{source}/{name}-{VERSION}.tgz"
            run("npm", "pack", "--silent", "--pack-destination", out, folder)
    (main / "package.json").write_text(json.dumps(manifest, indent=2))
    run("npm", "pack", "--silent", "--pack-destination", out, main)


def read_library(given: Path, work: Path) -> tuple[System, list[Path]]:
    if given.is_dir():
        name = "macosx_14_0_arm64" if sys.platform == "darwin" else f"manylinux_2_28_{platform.machine()}"
    else:
        [name] = [name for name in SYSTEMS if name in given.name]
        shutil.unpack_archive(given, work / name)
        [given] = (work / name).iterdir()
    suffixes = (".so", ".dylib", ".dll")
    return SYSTEMS[name], sorted(file for file in given.iterdir() if file.suffix in suffixes or "LICENSE" in file.name)


def main(language: str, out: str, *given: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        libraries = dict(read_library(Path(each), Path(work)) for each in given)
        {"csharp": csharp, "go": go, "java": java, "node": node}[language](libraries, Path(work), Path(out).resolve())


if __name__ == "__main__":
    main(*sys.argv[1:])
