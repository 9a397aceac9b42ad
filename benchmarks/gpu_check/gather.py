"""The stage `gather`: download all that the other stages need, small enough to carry to a machine with no network."""

import platform
import re
import shutil
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from benchmarks.gpu_check.workspace import ROOT, run
from tools.ggml.fetch import fetch

# Of llama.cpp, what its CMake files read when they build the two servers.
_NEEDED_SOURCE = re.compile(
    r"[^/]+/vendor/llama\.cpp/"
    r"(CMakeLists\.txt|LICENSE|(cmake|common|ggml|include|licenses|src|tools|vendor)/.*|scripts/.*\.cmake"
    r"|ui/apps/chat/(CMakeLists\.txt|sources\.cmake|ui\.\w+\.in))"
)
_UNUSED_PACKAGES = {"kopf", "kubernetes"}  # only the operator on Kubernetes imports them
_TEST_PACKAGES = ["gguf", "hatchling", "openai", "pytest", "pytest-timeout", "pytest-xdist"]
# Too large to carry, so the tests use the machine's own. Its transformers may need another version of the hub's client.
_REFERENCE_PACKAGES = ["torch", "transformers"]
_HUB_PACKAGES = ["huggingface-hub", "hf-xet", "filelock", "fsspec"]
_PIP_DOWNLOAD = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
_PIP_CURE = "this stage needs pip and a network; or run it elsewhere, and bring its folder"


def gather(workspace, python_version=None, installed=None, with_torch=False):
    """`installed` is a file that names packages which the other machine has, and whose wheels are then left out."""
    workspace.gathered.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=workspace.gathered) as name:
        draft = Path(name)
        if not workspace.source_archive.exists():
            trim_source(fetch(draft), draft / "trimmed")
            (draft / "trimmed").replace(workspace.source_archive)
        if platform.system() == "Linux":
            _download_nvml_header(draft, workspace.nvml_header)
        _download_wheels(draft / "wheels", python_version, with_torch)
        listed = re.findall(r"^[\w.-]+", installed.read_text(), re.MULTILINE) if installed else []
        _drop_wheels(draft / "wheels", listed if with_torch else listed + _HUB_PACKAGES)
        shutil.rmtree(workspace.wheels, ignore_errors=True)
        (draft / "wheels").replace(workspace.wheels)
    return describe(workspace)


def describe(workspace):
    size = sum(file.stat().st_size for file in workspace.gathered.rglob("*") if file.is_file())
    return f"{size / 2**20:.1f} MiB in {workspace.gathered}"


def trim_source(archive, trimmed):
    """Repack what the build needs, in the source package's own layout, which tools/ggml/build expects."""
    with tarfile.open(archive) as old, tarfile.open(trimmed, "w:xz", preset=3) as new:
        for member in old:
            if member.isfile() and _NEEDED_SOURCE.fullmatch(member.name):
                new.addfile(member, old.extractfile(member))


def _download_nvml_header(folder, header):
    """ggml includes it, and a toolkit that is little more than nvcc lacks it."""
    run(*_PIP_DOWNLOAD, "--constraint", ROOT / "constraints.txt", "--dest", folder, "nvidia-nvml-dev", cure=_PIP_CURE)
    with zipfile.ZipFile(next(folder.glob("nvidia_nvml_dev-*.whl"))) as wheel:
        header.write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith("/nvml.h"))))


def _download_wheels(folder, python_version, with_torch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = {re.match(r"[\w.-]+", requirement)[0] for requirement in project["dependencies"]} - _UNUSED_PACKAGES
    flags = ["--constraint", ROOT / "constraints.txt", "--only-binary", ":all:", "--dest", folder]
    if python_version:
        flags += ["--python-version", python_version]
    names |= {*_TEST_PACKAGES, *(_REFERENCE_PACKAGES if with_torch else [])}
    run(*_PIP_DOWNLOAD, *flags, *sorted(names), cure=_PIP_CURE)


def _drop_wheels(folder, names):
    unwanted = set(map(_normalized, names))
    for wheel in folder.glob("*.whl"):
        if _normalized(wheel.name.split("-")[0]) in unwanted:
            wheel.unlink()


def _normalized(name):
    return re.sub(r"[-_.]+", "-", name).lower()
