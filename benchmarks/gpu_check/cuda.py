"""Finding CUDA's parts on a machine that has no whole toolkit, but a driver and PyTorch's packages."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from benchmarks.gpu_check.workspace import CheckError, output_of

_TOOLKIT = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
_DRIVER_FOLDERS = ["/usr/local/nvidia/lib64", "/usr/lib/wsl/lib"]  # in containers, and under Windows


def nvcc():
    return shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which("nvcc", path=_TOOLKIT / "bin")


def _library_folders():
    """Where cuBLAS, the runtime and the driver may be, outside the loader's own search path. The toolkit's first."""
    in_packages = [
        library.parent
        for folder in sys.path
        for name in ("libcublas", "libcudart")
        for library in sorted(Path(folder).glob(f"nvidia/*/lib/{name}.so.*"))
    ]
    folders = [_TOOLKIT / "lib64", *in_packages, *map(Path, _DRIVER_FOLDERS)]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def link_missing_libraries(folder):
    """Link the libraries that the CUDA back end needs and the loader does not find into its folder, where it looks.

    LD_LIBRARY_PATH would also reach PyTorch in the tests, which needs its own versions of them.
    """
    back_end = folder / "libggml-cuda.so"
    while back_end.exists():
        missing = set(re.findall(r"(\S+) => not found", output_of("ldd", back_end)))
        found = [file for name in missing if not (folder / name).exists() and (file := _library(name))]
        if not found:
            return
        for file in found:
            (folder / file.name).symlink_to(file)


def build_settings(headers, nvml_header):
    """The environment in which tools/ggml/build compiles for this machine's cards alone.

    `headers` is a folder for those that the toolkit lacks.
    """
    if not (compiler := nvcc()):
        raise CheckError("CUDA's compiler, nvcc, is missing; install the CUDA toolkit, or pass --device vulkan")
    settings = {"CUDACXX": compiler}
    if "CUDA_ARCHITECTURES" not in os.environ:
        capabilities = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
        if not capabilities:
            raise CheckError("nvidia-smi names no card to compile for; set CUDA_ARCHITECTURES, such as 89-real")
        settings["CUDA_ARCHITECTURES"] = ";".join(sorted({f"{each.replace('.', '')}-real" for each in capabilities}))
    flags = _flags_for_missing_parts(compiler, headers, nvml_header)
    return settings | {"CMAKE_ARGS": f"{shlex.join(flags)} {os.environ.get('CMAKE_ARGS', '')}"}


def _flags_for_missing_parts(compiler, headers, nvml_header):
    toolkit, flags = Path(compiler).resolve().parents[1], [f"-DCMAKE_CUDA_FLAGS=-I{headers}"]
    headers.mkdir(parents=True, exist_ok=True)
    if not output_of(compiler, "-E", "-x", "cu", "-include", "nvml.h", os.devnull):
        if not nvml_header.exists():
            raise CheckError("CUDA's nvml.h is missing; install the whole CUDA toolkit, or run the stage gather")
        shutil.copy(nvml_header, headers)
    if not output_of(compiler, "-E", "-x", "cu", "-include", "cublas_v2.h", os.devnull):
        major = re.search(r"release (\d+)", output_of(compiler, "--version"))[1]
        if not (cublas := _library(f"libcublas.so.{major}")):
            raise CheckError(f"cuBLAS {major} is missing; install the whole CUDA toolkit, or the package nvidia-cublas")
        # Python's package has the headers too, but among those of another CUDA runtime, which nvcc must not see.
        for header in cublas.parents[1].glob("include/cublas*.h"):
            shutil.copy(header, headers)
        flags += [f"-DCUDA_cublas_LIBRARY={cublas}"]
        flags += [f"-DCUDA_cublasLt_LIBRARY={cublas.with_name(f'libcublasLt.so.{major}')}"]
    if not (toolkit / "lib64/stubs/libcuda.so").exists() and (driver := _library("libcuda.so.1")):
        flags += [f"-DCUDA_cuda_driver_LIBRARY={driver}"]
    return flags


def _library(name):
    known_to_loader = re.findall(rf"=> (\S+/{re.escape(name)})$", output_of("/sbin/ldconfig", "-p"), re.MULTILINE)
    candidates = [*(folder / name for folder in _library_folders()), *map(Path, known_to_loader)]
    return next((file for file in candidates if file.exists()), None)
