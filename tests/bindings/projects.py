"""A user's project in each language, outside the checkout. Each takes a source file and gives its command."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKED = Path(os.environ.get("QWEN_ONNX_PACKAGES", ROOT / "build/bindings"))
GO_MODULE = "example.invalid/qwenonnx.git"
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


def run_as_shipped(*command):
    """From another folder, and with no variable but the one that tells Java how paths are spelt."""
    return run("env", "-i", "LC_ALL=C.UTF-8", shutil.which(command[0]), *command[1:], cwd="/")


def csharp(source, folder, *others):
    """The others are folders that each hold one more package."""
    dotnet = Path(os.environ["DOTNET_ROOT"], "dotnet")
    shutil.copy(source, folder)
    more = "".join(f'<PackageReference Include="{each.name}" Version="*" />' for each in others)
    (folder / "App.csproj").write_text(CSPROJ.replace("</ItemGroup>", f"{more}</ItemGroup>"))
    flags = ["--disable-build-servers", "--output", "out", *(f"--source={each}" for each in (PACKED, *others))]
    run(dotnet, "build", *flags, cwd=folder, NUGET_PACKAGES=folder.parent / "nuget")  # a cache would hide a new pack
    return [dotnet, folder / "out/App.dll"]


def go(source, folder, **target):
    """git is told that the module's address means the repository on this disk."""
    (folder / source.name).write_text(source.read_text().replace('"qwenonnx"', f'"{GO_MODULE}"'))
    variables = {"GOPRIVATE": "example.invalid", "GOMODCACHE": folder.parent / "go", "GOFLAGS": "-modcacherw"}
    variables |= {"GIT_ALLOW_PROTOCOL": "https:file", "GIT_CONFIG_COUNT": "1"}
    variables |= {
        "GIT_CONFIG_KEY_0": f"url.{PACKED.as_uri()}/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://example.invalid/",
    }
    for step in (["mod", "init", "app"], ["get", f"{GO_MODULE}@v0.1.0"], ["build", "-o", "app"], ["vet"]):
        run("go", *step, cwd=folder, CGO_ENABLED="0", **variables | target)
    return [folder / "app"]


def java(source, folder):
    [own], needed = PACKED.glob("**/qwen-onnx-*.jar"), (ROOT / "build/bindings/java").glob("[gj]*.jar")
    jars = os.pathsep.join(shutil.copy(jar, folder) for jar in (own, *needed))
    return ["java", f"-Duser.home={folder}", "-cp", jars, shutil.copy(source, folder)]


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
