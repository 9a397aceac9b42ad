"""The stages `build` and `pack`: one folder with ggml for this machine, and llama.cpp's two servers on that ggml."""

import os
import platform
import shlex
import shutil
from pathlib import Path

from benchmarks.gpu_check import cuda
from benchmarks.gpu_check.workspace import ROOT, CheckError, cores, output_of, run, run_together

DEVICES = ["cuda", "vulkan", "metal", "cpu"]
_SERVERS = ["llama-server", "ggml-rpc-server"]
_GGML_FILES = ["libggml*"]
_LLAMA_FILES = [*_SERVERS, "libllama*", "libmtmd*"]
# llama.cpp gets no back end of its own. It loads those beside it, which are the ones that our workers load.
_LLAMA_OPTIONS = {
    "ON": ["BUILD_SHARED_LIBS", "CMAKE_BUILD_WITH_INSTALL_RPATH", "GGML_BACKEND_DL", "GGML_RPC"],
    "OFF": [
        *("GGML_CPU", "GGML_METAL", "GGML_BLAS", "GGML_NATIVE", "GGML_CCACHE", "LLAMA_OPENSSL"),
        *("LLAMA_BUILD_APP", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI"),
    ],
}


def build(workspace, device=None, binaries=None):
    """Fill the folder of binaries: from the folder `binaries`, from a packed archive, or by compiling."""
    if workspace.binaries.exists():
        return f"{workspace.binaries} is there already; remove it to build again"
    draft = workspace.work / "bin.draft"  # so that a build that was cut short is never taken for a whole one
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    if binaries:
        _copy(_finished_files(binaries), draft)
        done = f"copied from {binaries}"
    elif workspace.binaries_archive.exists():
        _extract(workspace.binaries_archive, draft)
        done = f"unpacked {workspace.binaries_archive.name}"
    elif workspace.source_archive.exists():
        done = f"compiled for {_compile(workspace, device or _machine_device(), draft)}"
    else:
        raise CheckError(f"{workspace.source_archive} is missing; run the stage gather, or name its folder: --gathered")
    cuda.link_missing_libraries(draft)
    draft.replace(workspace.binaries)
    return done


def built_device(workspace, wanted=None):
    """The device to run on. It is the CPU only if that was asked for."""
    built = [device for device in DEVICES if any(workspace.binaries.glob(f"libggml-{device}*"))]
    if not built:
        raise CheckError(f"{workspace.binaries} has no ggml; run the stage build")
    if wanted not in (None, *built):
        raise CheckError(f"{workspace.binaries} has no back end for {wanted}; remove it, and run the stage build again")
    if not wanted and built == ["cpu"]:
        raise CheckError(f"{workspace.binaries} has no GPU back end; remove it and build again, or pass --device cpu")
    return wanted or built[0]


def _machine_device():
    if output_of("nvidia-smi", "--list-gpus"):
        return "cuda"
    if platform.system() == "Darwin":
        return "metal"
    if any(Path("/dev/dri").glob("renderD*")):
        return "vulkan"
    raise CheckError("no GPU was found; check its driver, or name it with --device (cpu, to try the check itself)")


def _compile(workspace, device, folder):
    settings = {"CPU_VARIANTS": os.environ.get("CPU_VARIANTS") or "native"}
    if device == "cuda":
        settings |= cuda.build_settings(workspace.work / "include", workspace.nvml_header)
    objects = _configure_llama_cpp(workspace)
    ggml = [ROOT / "tools/ggml/build", workspace.source_archive, folder, *dict.fromkeys(["cpu", "rpc", device])]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or max(cores() // 2, 1)
    llama_cpp = ["cmake", "--build", objects, "--parallel", jobs, "--target", *_SERVERS]
    # At the same time, because each ends in a few long files that would leave most cores idle.
    run_together([ggml, llama_cpp], env=settings, cure="the reason is in its output, on the terminal")
    _copy(_matching(objects / "bin", _LLAMA_FILES), folder)
    return device


def _configure_llama_cpp(workspace):
    """Returns its build folder. That is kept, so a second try goes on where the first stopped."""
    unpacked, objects = workspace.work / "source", workspace.work / "objects"
    _extract(workspace.source_archive, unpacked)
    flags = [f"-D{option}={value}" for value, options in _LLAMA_OPTIONS.items() for option in options]
    flags += ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_NUMBER=0", "-DLLAMA_BUILD_COMMIT=packaged"]
    flags += [f"-DCMAKE_INSTALL_RPATH={'@loader_path' if platform.system() == 'Darwin' else '$ORIGIN'}"]
    flags += shlex.split(os.environ.get("LLAMA_CMAKE_ARGS", ""))
    source = next(unpacked.glob("*/vendor/llama.cpp"))
    command = ["cmake", "-S", source, "-B", objects, "-G", "Ninja", "--log-level=WARNING", *flags]
    # Inside a clone, llama.cpp would take that clone's commit for its own, and compile again whenever it changes.
    run(*command, env={"GIT_CEILING_DIRECTORIES": str(unpacked)}, cure="it needs ninja and a C++ compiler")
    return objects


def pack(workspace, folder=None):
    """Put finished binaries among the gathered files, in place of the source, so that `build` only unpacks them."""
    files = _finished_files(folder or workspace.binaries)
    workspace.gathered.mkdir(parents=True, exist_ok=True)
    draft = workspace.binaries_archive.with_suffix(".draft")
    command = ["tar", "-cJf", draft, "-C", files[0].parent, *(file.name for file in files)]
    run(*command, env={"XZ_OPT": "--threads=0"}, cure="check that xz is installed and the disk has room")
    draft.replace(workspace.binaries_archive)
    workspace.source_archive.unlink(missing_ok=True)


def _finished_files(folder):
    if missing := [name for name in [*_SERVERS, "libggml-base*", "libggml-rpc*"] if not any(folder.glob(name))]:
        raise CheckError(f"{folder} has no {missing[0]}; run the stage build, or name another folder with --binaries")
    return _matching(folder, _GGML_FILES + _LLAMA_FILES)


def _copy(files, folder):
    for file in files:
        shutil.copy(file, folder, follow_symlinks=False)


def _matching(folder, patterns):
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})


def _extract(archive, folder):
    folder.mkdir(parents=True, exist_ok=True)
    run(
        "tar",
        "-xf",
        archive,
        "-C",
        folder,
        "--no-same-owner",
        cure=f"check that xz is installed and {archive} is whole",
    )
