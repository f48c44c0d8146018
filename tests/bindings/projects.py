"""A user's project in each language, outside the checkout. Each takes a source file and gives its command."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKED, LIBRARY = ROOT / "build/bindings", ROOT / "build/library"
CSPROJ = """<Project Sdk="Microsoft.NET.Sdk">
  <PropertyGroup>
    <TargetFramework>net$(BundledNETCoreAppTargetFrameworkVersion)</TargetFramework>
    <OutputType>Exe</OutputType>
    <ImplicitUsings>enable</ImplicitUsings>
    <Nullable>enable</Nullable>
  </PropertyGroup>
  <ItemGroup><PackageReference Include="QwenOnnx" Version="0.1.0" /></ItemGroup>
</Project>"""


def run(*command, cwd=None, **variables):
    environment = os.environ | {"LC_ALL": "C.UTF-8"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def csharp(source, folder):
    dotnet = Path(os.environ["DOTNET_ROOT"], "dotnet")
    shutil.copy(source, folder)
    (folder / "App.csproj").write_text(CSPROJ)
    flags = ["--disable-build-servers", "--source", PACKED, "--output", "out"]
    run(dotnet, "build", *flags, cwd=folder, NUGET_PACKAGES=folder.parent / "nuget")  # a cache would hide a new pack
    return [dotnet, folder / "out/App.dll"]


def go(source, folder):
    shutil.copy(source, folder)
    run("go", "mod", "init", "app", cwd=folder)
    module = ROOT / "runtime/embed/bindings/go"
    run("go", "mod", "edit", "-require=qwenonnx@v0.1.0", f"-replace=qwenonnx={module}", cwd=folder)
    for verb in ("build", "vet"):
        run("go", verb, cwd=folder, PKG_CONFIG_PATH=LIBRARY)
    return ["env", f"LD_LIBRARY_PATH={LIBRARY}", folder / "app"]


def java(source, folder):
    return ["java", f"-Djna.library.path={LIBRARY}", "-cp", PACKED / "java/*", shutil.copy(source, folder)]


def node(source, folder):
    (folder / "package.json").write_text('{"type": "module"}')
    install = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", PACKED / "qwen-onnx-0.1.0.tgz"]
    if source.stem != "chat":
        run(*install, cwd=folder)
    else:  # it holds the package's types to a real use
        run(*install, "typescript@7.1.2", "@types/node@20", cwd=folder)
        shutil.copy(source, folder / "typed.ts")
        run("npx", "tsc", "--noEmit", "--strict", "--module", "nodenext", "--types", "node", "typed.ts", cwd=folder)
    return ["node", shutil.copy(source, folder)]
