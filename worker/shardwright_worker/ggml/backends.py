"""The GPUs that ggml's back ends find, or why they find none. A release build of ggml does not say that itself."""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_size_t
from typing import Any

from shardwright.protocol.local_gpus import GPU_VARIABLE, OFF, LocalGpu
from shardwright_worker.ggml.library import GPU, INTEGRATED_GPU, api, bind, folder, logged_errors

_SIGNATURES = {
    "backend_dev_count": ">z",
    "backend_dev_get": "z>p",
    "backend_dev_get_props": "pp>",
    "backend_dev_name": "p>s",
    "backend_dev_type": "p>i",
}
_CUDA_FAILED = "failed to initialize CUDA: "
# By a part of the CUDA runtime's own message.
_CUDA_CURES = {
    "insufficient": "NVIDIA's driver is too old for the CUDA that ggml was compiled with; upgrade the driver",
    "no CUDA-capable device": "the driver shows this process no card; check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "stub library": "the libcuda.so.1 that was loaded is the toolkit's stub; take its folder off LD_LIBRARY_PATH",
}


class _DeviceProperties(ctypes.Structure):
    """ggml-backend.h's struct ggml_backend_dev_props."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("capabilities", c_bool * 64),  # with room for those that later versions add
    )


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    return api() | bind(_SIGNATURES)


def gpus() -> list[int]:
    """Return the devices that a worker may take, best first.

    Integrated GPUs count only where there is no other. All are of one back end, since CUDA and Vulkan would each list
    the same card. ggml lists a software Vulkan driver only if GGML_VK_VISIBLE_DEVICES names it.
    """
    devices = _all_gpus()
    type_of = _functions()["backend_dev_type"]
    back_end_of = api()["backend_dev_backend_reg"]
    if wanted := os.environ.get(GPU_VARIABLE):
        return [device for device in devices if _name(device).lower() == wanted.lower()]
    devices = [device for device in devices if type_of(device) == GPU] or devices
    return [device for device in devices if back_end_of(device) == back_end_of(devices[0])]


def cards() -> list[LocalGpu]:
    """Return `gpus` with their free memory.

    One that cannot tell it, being full or another process's alone, is left out.
    """
    found = []
    for device in gpus():
        free = c_size_t()
        total = c_size_t()
        name = _name(device)
        api()["backend_dev_memory"](device, ctypes.byref(free), ctypes.byref(total))
        description = api()["backend_dev_description"](device).decode().strip()
        is_shared = shares_host_memory(device)
        if total.value:
            free_bytes = min(free.value, total.value)
            found.append(
                LocalGpu(name=name, description=description, free_bytes=free_bytes, shares_host_memory=is_shared)
            )
    return found


def shares_host_memory(device: int) -> bool:
    # Metal calls Apple's GPU a dedicated one.
    return _functions()["backend_dev_type"](device) == INTEGRATED_GPU or _name(device).startswith("MTL")


def pci_address(device: int) -> str | None:
    """Return the id that a card has in every process that opens it, if its back end tells one."""
    properties = _DeviceProperties()
    _functions()["backend_dev_get_props"](device, ctypes.byref(properties))
    return str(properties.device_id.decode()) if properties.device_id else None


def why_no_gpu() -> str:
    """Return the cause and its cure, for when `gpus` or `cards` is empty."""
    wanted = os.environ.get(GPU_VARIABLE, "")
    names = ", ".join(map(_name, _all_gpus()))
    if wanted.lower() == OFF:
        return f"{GPU_VARIABLE} is {OFF}"
    if gpus():
        return f"ggml cannot read the memory of {names}; check what else is using the GPU"
    if names:
        return f"{GPU_VARIABLE} is {wanted}, but ggml finds only {names}; name one of those"
    compiled = [name for name in ("CUDA", "Vulkan", "Metal") if (folder() / _file_name(name)).exists()]
    if not compiled:
        return "this ggml was compiled without a GPU back end; use a GPU image, or install again with the GPU's toolkit"
    return "; and ".join(_why_not_loaded(name) or _why_no_device(name) for name in compiled)


def _all_gpus() -> list[int]:
    functions = _functions()
    devices = map(functions["backend_dev_get"], range(functions["backend_dev_count"]()))
    return [device for device in devices if functions["backend_dev_type"](device) in (GPU, INTEGRATED_GPU)]


def _name(device: int) -> str:
    return str(_functions()["backend_dev_name"](device).decode())


def _file_name(back_end: str) -> str:
    return f"libggml-{back_end.lower()}.so"


def _why_not_loaded(back_end: str) -> str | None:
    """Open the library again, to get the loader's message that ggml dropped."""
    try:
        ctypes.CDLL(str(folder() / _file_name(back_end)), os.RTLD_NOW)
    except OSError as error:
        missing = re.match(r"(\S+): cannot open shared object file", str(error))
        return f"the {back_end} back end does not load: {_about_missing(missing[1]) if missing else error}"
    return None


def _about_missing(library: str) -> str:
    if library.startswith("libcuda."):
        return f"there is no NVIDIA driver ({library} is missing); install one, or in a container use NVIDIA's runtime"
    if library.startswith(("libcudart.", "libcublas")):
        return (
            f"{library} is missing; install that version of CUDA's libraries, or name their folder in LD_LIBRARY_PATH"
        )
    if library.startswith("libvulkan."):
        return f"Vulkan's loader ({library}) is missing; on Debian, install libvulkan1"
    return f"{library} is missing; install it, or name its folder in LD_LIBRARY_PATH"


def _why_no_device(back_end: str) -> str:
    if back_end == "Vulkan":
        return "Vulkan finds no GPU; install the card's driver for Vulkan 1.2 or later, and allow access to /dev/dri"
    cuda_error = next((line.partition(_CUDA_FAILED)[2] for line in logged_errors if _CUDA_FAILED in line), None)
    if back_end == "CUDA" and cuda_error:
        cure = next(
            (cure for sign, cure in _CUDA_CURES.items() if sign in cuda_error), "check the driver with nvidia-smi"
        )
        return f"CUDA does not start ({cuda_error}): {cure}"
    return f"the {back_end} back end finds no GPU; check the driver"
