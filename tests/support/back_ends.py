"""Folders for SHARDWRIGHT_GGML: the real ggml and its CPU back end, with or without a stand-in for CUDA's."""

import ctypes
import math
import subprocess
from contextlib import contextmanager
from pathlib import Path

from shardwright.model.storage import F16
from shardwright_worker.ggml.library import api
from shardwright_worker.ggml.library import folder as real_folder
from shardwright_worker.ggml.tensors import TensorHeader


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


@contextmanager
def converting_attention(device):
    """Have the CPU's buffers give attention nodes the memory that CUDA's and Metal's do: with an F16 copy of K and V.

    The rule is that of ggml_cuda_flash_attn_ext_get_alloc_size, and ggml's own allocator then lays the graphs out.
    """
    tensor_bytes = ctypes.CDLL(str(min(real_folder().glob("libggml-base.*")))).ggml_nbytes
    tensor_bytes.argtypes, tensor_bytes.restype = [ctypes.c_void_p], ctypes.c_size_t

    @ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
    def alloc_size(_, tensor):
        size = tensor_bytes(tensor)
        if api()["op_desc"](tensor) == b"FLASH_ATTN_EXT":
            for cached in map(TensorHeader.from_address, TensorHeader.from_address(tensor).sources[1:3]):
                size += 0 if cached.type == F16.ggml_id else F16.size(math.prod(cached.shape))
        return size

    methods = (ctypes.c_void_p * 6).from_address(device.buffer_type)  # as in ggml-backend-impl.h
    original, methods[5] = methods[5], ctypes.cast(alloc_size, ctypes.c_void_p)
    try:
        yield
    finally:
        methods[5] = original
