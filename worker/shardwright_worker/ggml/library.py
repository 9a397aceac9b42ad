"""Loading ggml's libraries, which are all that we take from the ggml-python package."""

import ctypes
import functools
import logging
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any, NewType

from shardwright.errors import ShardwrightError
from shardwright_worker.ggml.signatures import SIGNATURES

log = logging.getLogger(__name__)
Tensor = NewType("Tensor", int)
BufferType = NewType("BufferType", int)

CPU, GPU, INTEGRATED_GPU = 0, 1, 2
_LOG_WARNING = 3


class EngineError(ShardwrightError):
    reason = "EngineFailed"


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LOGGER = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
WATCHER = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
_C_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int, "l": c_int64, "z": c_size_t, "f": c_float, "b": c_bool}
_C_TYPES |= {"s": c_char_p, "I": _InitParams, "L": _LOGGER, "W": WATCHER}


def _log(level: int, text: bytes, _: object) -> None:
    log.log(logging.WARNING if level in (_LOG_WARNING, _LOG_WARNING + 1) else logging.DEBUG, "%s", text.strip())


_LOG_CALLBACK = _LOGGER(_log)


def _folders() -> tuple[Path, Path]:
    """Where libggml is, and where its back ends are."""
    if given := os.environ.get("SHARDWRIGHT_GGML"):
        return Path(given), Path(given)
    root = Path(str(metadata.distribution("ggml-python").locate_file("")))
    return root / "ggml" / "lib", root / "bin"


@functools.cache
def c() -> dict[str, Callable[..., Any]]:
    # By default idle threads spin for milliseconds, and starve the next worker if it shares their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    libraries, back_ends = _folders()
    try:
        library = ctypes.CDLL(str(next(libraries.glob("libggml.*"))))
    except (OSError, StopIteration) as error:
        raise EngineError(f"ggml's library cannot be loaded ({error}); install ggml-python again") from None
    functions: dict[str, Callable[..., Any]] = {}
    for name, signature in SIGNATURES.items():
        arguments, result = signature.split(">")
        function = functions[name] = library[f"ggml_{name}"]
        function.argtypes, function.restype = [_C_TYPES[letter] for letter in arguments], _C_TYPES.get(result)
    functions["log_set"](_LOG_CALLBACK, None)
    if not functions["backend_dev_by_type"](CPU):  # a portable build keeps its back ends apart
        functions["backend_load_all_from_path"](bytes(back_ends))
    return functions


def return_freed_memory() -> None:
    """Have glibc hand large blocks back at once. Left alone, it keeps ever larger ones, which no plan counts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mmap_threshold, trim_threshold = -3, -1
        mallopt(mmap_threshold, 1 << 20)
        mallopt(trim_threshold, 4 << 20)


def new_context(tensors: int, more_bytes: int = 0) -> int:
    """For the descriptions of tensors, not their values."""
    return int(c()["init"](_InitParams(c()["tensor_overhead"]() * tensors + more_bytes, None, True)))
