"""The devices that the built ggml finds, as llama.cpp names them."""

import re
import subprocess
import sys
from dataclasses import dataclass

from benchmarks.gpu_check.workspace import CheckError


@dataclass(frozen=True)
class Gpu:
    name: str  # such as CUDA0
    description: str
    free_bytes: int


def find_gpus(binaries, device):
    """None for the CPU. For any other device at least one, or an error that says why there is none."""
    if device == "cpu":
        return []
    listing = _run(binaries / "llama-server", "--list-devices")
    found = re.findall(r"^ +(\w+): (.*) \([1-9]\d* MiB, (\d+) MiB free\)$", listing, re.MULTILINE)
    if not found:
        # ggml passes over a back end that does not load without a word, so ask the loader.
        load = "import ctypes, sys; [ctypes.CDLL(file) for file in sys.argv[1:]]"
        cause = _run(sys.executable, "-c", load, *binaries.glob(f"libggml-{device}*")).splitlines()[-1:] or [listing]
        raise CheckError(f"ggml finds no {device} device ({cause[0].strip()}); check the driver, or pass --device")
    return [Gpu(name, description, int(free) << 20) for name, description, free in found]


def _run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120).stdout
