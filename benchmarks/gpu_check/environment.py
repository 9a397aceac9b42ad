"""A virtual environment made from the gathered wheels, in which the project runs from its source tree.

Wheels are only unpacked: that takes a second, and needs no pip. What they lack, such as PyTorch, comes from the Python
that runs the check.
"""

import os
import platform
import shutil
import site
import sys
import sysconfig
import tomllib
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.workspace import ROOT, CheckError


def prepare_python(workspace):
    """The Python that can run the project. With no wheels gathered that is this one, if the project is installed."""
    wheels = sorted(workspace.wheels.glob("*.whl"))
    if not wheels:
        if find_spec("shardwright"):
            return Path(sys.executable)
        raise CheckError(f"{workspace.wheels} has no wheels; run the stage gather, or name its folder with --gathered")
    stamp, contents = workspace.venv / "made-from", "\n".join(map(str, [sys.executable, ROOT, *wheels]))
    if not stamp.exists() or stamp.read_text() != contents:
        _check_version(wheels)
        _create(workspace, wheels)
        stamp.write_text(contents)
    return workspace.python


def stage_environment(workspace):
    """The caller's own, so that settings reach the workers, with our ggml and nothing that needs a network."""
    ours = {"SHARDWRIGHT_GGML": workspace.binaries, "SHARDWRIGHT_CACHE": workspace.work / "cache", "HF_HUB_OFFLINE": 1}
    inherited = {name: value for name, value in os.environ.items() if name != "SHARDWRIGHT_API_KEYS"}
    return inherited | {name: str(value) for name, value in ours.items()}


def compile_kernels():
    """Our own x86-64 kernels, as installing the project would. A GPU has no use for them."""
    is_compiled = any(ROOT.glob("worker/shardwright_worker/ggml/kernels-*.so"))
    if (platform.system(), platform.machine()) == ("Linux", "x86_64") and not is_compiled:
        import hatch_build  # which needs hatchling, so only the prepared Python can import it

        hatch_build.compile_kernels()


def _check_version(wheels):
    own = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for wheel in wheels:
        abi = wheel.stem.split("-")[-2]
        if abi.startswith("cp") and abi != own:
            version = sysconfig.get_python_version()
            raise CheckError(f"{wheel.name} is not for Python {version}; gather with --python-version {version}")


def _create(workspace, wheels):
    shutil.rmtree(workspace.venv, ignore_errors=True)
    venv.create(workspace.venv, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(workspace.venv)}))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda wheel: _unpack(wheel, packages), wheels))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, sources = settings["project"], settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    inherited = [folder for folder in [site.getusersitepackages(), *site.getsitepackages()] if folder in sys.path]
    paths = [*((ROOT / source).parent for source in sources), ROOT, *inherited]
    (packages / "shardwright.pth").write_text("".join(f"{path}\n" for path in paths))
    # What installing the project would add: its version for importlib.metadata, and its command.
    (metadata := packages / f"shardwright-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: shardwright\nVersion: {project['version']}\n")
    module, function = project["scripts"]["shardwright"].split(":")
    command = workspace.python.with_name("shardwright")
    command.write_text(f"#!{workspace.python}\nfrom {module} import {function}\n\n{function}()\n")
    command.chmod(0o755)


def _unpack(wheel, packages):
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            # Made here, because zipfile fails if another thread makes a shared folder at the same moment.
            (packages / member.filename).parent.mkdir(parents=True, exist_ok=True)
            file = Path(archive.extract(member, packages))
            if member.external_attr >> 16 & 0o100:
                file.chmod(0o755)
