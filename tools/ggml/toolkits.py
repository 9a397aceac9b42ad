"""Chooses the GPU back ends to compile for this machine. Run as a script, it says what it chose.

A GPU back end takes many minutes to compile, so it takes both a card and its toolkit. CMAKE_ARGS overrules that,
with -DGGML_CUDA=ON or OFF, and the same for GGML_VULKAN and GGML_METAL.
"""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

NAMES = {"cuda": "CUDA", "vulkan": "Vulkan", "metal": "Metal"}


@dataclass
class Choice:
    back_ends: list[str] = field(default_factory=list)  # as tools/ggml/build names its parts
    environment: dict[str, str] = field(default_factory=dict)  # what that script needs to know for them
    lacking: list[str] = field(default_factory=list)  # for a card that goes unused, what to install


def choose(devices: Path = Path("/dev")) -> Choice:
    choice, cards, nvcc = Choice(), _nvidia_cards(), _nvcc()

    cuda = _ordered("cuda")
    if cuda is None and cards:
        if not nvcc:
            choice.lacking.append("CUDA needs NVIDIA's toolkit, and its nvcc is not on PATH or under CUDA_HOME")
        elif _output(nvcc, "-E", "-x", "cu", "-include", "cublas_v2.h", "-include", "nvml.h", os.devnull) is None:
            choice.lacking.append(f"CUDA needs cuBLAS and NVML, and {nvcc} lacks cublas_v2.h or nvml.h")
        else:
            cuda = True
    if cuda:
        choice.back_ends.append("cuda")
        if nvcc:
            choice.environment["CUDACXX"] = nvcc
        if cards and not os.environ.get("CUDA_ARCHITECTURES"):
            choice.environment["CUDA_ARCHITECTURES"] = ";".join(f"{card}-real" for card in cards)

    vulkan = _ordered("vulkan")
    if vulkan is None and not cuda and (cards or any(devices.glob("dri/renderD*"))):
        vulkan = _has_vulkan_toolkit()
        if not vulkan:
            choice.lacking.append("Vulkan needs glslc, SPIR-V's headers, and Vulkan's of 1.3.272 or later")
    if vulkan:
        choice.back_ends.append("vulkan")

    metal = _ordered("metal")
    if metal or (metal is None and (platform.system(), platform.machine()) == ("Darwin", "arm64")):
        choice.back_ends.append("metal")
    return choice


def _ordered(back_end: str) -> bool | None:
    """Whether CMAKE_ARGS turns the back end on or off, or None if it leaves that to us."""
    values = re.findall(rf"-D ?GGML_{back_end.upper()}(?::BOOL)?=(\w+)", os.environ.get("CMAKE_ARGS", ""))
    return values[-1].upper() in ("1", "ON", "TRUE", "YES", "Y") if values else None


def _nvidia_cards() -> list[str]:
    """The compute capabilities of the cards that the driver finds, such as 89."""
    listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or ""
    return sorted({major + minor for major, minor in re.findall(r"^(\d+)\.(\d)$", listed, re.MULTILINE)})


def _nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which(f"{home}/bin/nvcc")


def _has_vulkan_toolkit() -> bool:
    sdk = Path(os.environ.get("VULKAN_SDK") or "/usr", "include")
    header = Path(os.environ.get("VULKAN_HEADERS") or sdk, "vulkan/vulkan_core.h")
    is_recent = header.is_file() and b"VK_EXT_layer_settings" in header.read_bytes()
    return is_recent and (sdk / "spirv").is_dir() and shutil.which("glslc") is not None


def _output(*command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    return None


if __name__ == "__main__":
    chosen = choose()
    if chosen.back_ends:
        names = " and ".join(NAMES[back_end] for back_end in chosen.back_ends)
        print(f"Compiling ggml for this processor and {names}. It can take ten minutes or more, once.")
    else:
        print("Compiling ggml for this processor. It takes a minute or two, once.")
    for reason in chosen.lacking:
        print(f"A GPU back end is left out: {reason}. To add it later, install that and run: make clean run")
