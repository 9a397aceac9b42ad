"""Compiles the worker's native libraries when the package is built: ggml, and our own kernels."""

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_ROOT = Path(__file__).parent
sys.path.insert(0, str(_ROOT / "tools/ggml"))  # hatchling loads this file by its path, and not as part of a package

import fetch  # noqa: E402
import toolkits  # noqa: E402

_BUILD = _ROOT / "tools/ggml/build"
_CACHE = _ROOT / "build/ggml"
_GGML = "shardwright_worker/ggml/lib"
# The variables that change what tools/ggml/build makes.
_SETTINGS = ("CMAKE_ARGS", "CPU_VARIANTS", "CUDA_ARCHITECTURES", "CUDACXX", "VULKAN_HEADERS", "CC", "CXX")
# A wheel may be installed on another machine, so it also has variants that any processor of its kind can run.
_WHEEL_VARIANTS = "native x64 haswell armv8.0_1 apple_m1"

_KERNELS = "worker/shardwright_worker/ggml/kernels-{}.so"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
_INSTRUCTION_SETS = {"avx2": _AVX2, "avx512": _AVX512}  # a library for each, of which a worker loads the best
# Sums are fused only where the source says so, or a row's rounding would depend on how many are beside it.
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-ffp-contract=off"]


class NativeLibraries(BuildHookInterface):  # type: ignore[type-arg]  # how many it takes depends on hatchling's version
    def dependencies(self) -> list[str]:
        return ["cmake>=3.24", "ninja", "pip>=23"] if _bundles_ggml() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["pure_python"], build_data["tag"] = False, f"py3-none-{_platform_tag()}"
        if _bundles_ggml() and version == "editable":
            libraries = _compile_ggml("native")
            shutil.rmtree(_ROOT / "worker" / _GGML, ignore_errors=True)
            shutil.copytree(libraries, _ROOT / "worker" / _GGML)
        elif _bundles_ggml():
            build_data["force_include"][str(_compile_ggml(_WHEEL_VARIANTS))] = _GGML
        # On other systems a worker uses ggml's kernels.
        if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
            compile_kernels()
            build_data["artifacts"] += map(_KERNELS.format, _INSTRUCTION_SETS)


def _bundles_ggml() -> bool:
    """Whoever names a ggml of their own, as the images do, has no use for a second."""
    return not os.environ.get("SHARDWRIGHT_GGML")


def _platform_tag() -> str:
    if platform.system() == "Darwin":  # Python may be built for two kinds of processor, and the libraries are for one
        return f"macosx_{platform.mac_ver()[0].split('.')[0]}_0_{platform.machine()}"
    return re.sub(r"[-.]", "_", sysconfig.get_platform())


def _compile_ggml(default_variants: str) -> Path:
    """Returns a folder of libraries. It is kept, and serves every later build with the same source and settings."""
    choice = toolkits.choose()
    given = {name: value for name in _SETTINGS if (value := os.environ.get(name))}
    settings = {"CPU_VARIANTS": default_variants} | given | choice.environment
    recipe = [fetch.PIN.read_text(), _BUILD.read_text(), _platform_tag(), choice.back_ends, settings]
    folder = _CACHE / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16]
    if folder.is_dir():
        return folder

    _CACHE.mkdir(parents=True, exist_ok=True)
    archive = fetch.fetch(_CACHE)
    with tempfile.TemporaryDirectory(dir=_CACHE) as work:
        built, shipped = Path(work, "built"), Path(work, "shipped")
        command = ["bash", str(_BUILD), str(archive), str(built), "cpu", *choice.back_ends]
        if subprocess.run(command, env=os.environ | settings).returncode:
            off = " ".join(f"-DGGML_{back_end.upper()}=OFF" for back_end in choice.back_ends)
            cure = f' To install without the GPU back end, set CMAKE_ARGS="{off}".' if off else ""
            raise SystemExit(f"ggml could not be compiled; the reason is above.{cure}")
        shipped.mkdir()
        for file in filter(_is_loaded_by_name, built.iterdir()):
            shutil.copy(file, shipped)
        shipped.rename(folder)  # last, so that an interrupted build is never taken for a finished one
    return folder


def _is_loaded_by_name(file: Path) -> bool:
    """A wheel holds no links, so of a versioned library's three names it gets the one that the loader asks for."""
    if re.match(r"libggml(-base)?\.", file.name):
        return re.fullmatch(r"[\w-]+\.(so\.\d+|\d+\.dylib)", file.name) is not None
    return True


def compile_kernels() -> None:
    compiler, sources = shlex.split(os.environ.get("CXX", "c++")), sorted(_ROOT.glob("worker/kernels/*.cpp"))

    def compile_for(name: str) -> None:
        library = _ROOT / _KERNELS.format(name)
        fresh = library.with_name(f"new-{os.getpid()}-{library.name}")
        subprocess.run([*compiler, *_FLAGS, *_INSTRUCTION_SETS[name], *sources, "-o", fresh], check=True)
        fresh.replace(library)  # writing over it would crash a worker that has it loaded

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_for, _INSTRUCTION_SETS))
