"""Folders for SHARDWRIGHT_GGML: the real ggml and its CPU back end, with or without a stand-in for CUDA's."""

import subprocess
from pathlib import Path

from shardwright_worker.ggml.library import folder as real_folder


def cpu_only(folder):
    """Fill a folder with the CPU back end alone, and return the environment that selects it."""
    for pattern in ("libggml.*", "libggml-base.*", "libggml-cpu*"):
        for library in real_folder().resolve().glob(pattern):
            (folder / library.name).symlink_to(library)
    return {"SHARDWRIGHT_GGML": str(folder), "SHARDWRIGHT_GPU": ""}


def with_cuda(folder, needs=None):
    """Add a stand-in for CUDA's back end. `needs` is a library that it is linked with, and that is then missing."""
    environment, linked = cpu_only(folder), [min(folder.glob("libggml-base.*"))]
    if needs:
        compile_library(folder / "gone.so", f"-Wl,-soname,{needs}", "-x", "c", "/dev/null")
        linked += ["-Wl,--no-as-needed", folder / "gone.so"]
    # Of several variants, the plainest runs anywhere.
    cpu = min(folder.glob("libggml-cpu*.so"), key=lambda path: ("x64" not in path.name, path.name))
    source = Path(__file__).with_name("cuda_stand_in.c")
    compile_library(folder / "libggml-cuda.so", f'-DCPU_BACK_END="{cpu}"', source, *linked, "-ldl")
    return environment | {"CUDA_VISIBLE_DEVICES": "0,1,2"}


def compile_library(path, *arguments):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, *arguments], check=True)
