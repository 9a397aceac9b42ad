"""Compiles the kernels when the package is built. On other systems than x86-64 Linux, a worker uses ggml's own."""

import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_LIBRARY = "worker/shardwright_worker/ggml/kernels-avx2.so"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# Sums are fused only where the source says so, or a row's rounding would depend on how many are beside it.
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-ffp-contract=off"]


class Kernels(BuildHookInterface):  # type: ignore[type-arg]  # how many it takes depends on hatchling's version
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return
        compiler, sources = shlex.split(os.environ.get("CXX", "c++")), Path(self.root).glob("worker/kernels/*.cpp")
        subprocess.run([*compiler, *_FLAGS, *_AVX2, *sorted(sources), "-o", Path(self.root, _LIBRARY)], check=True)
        build_data["artifacts"].append(_LIBRARY)
        build_data["pure_python"], build_data["tag"] = False, "py3-none-linux_x86_64"
