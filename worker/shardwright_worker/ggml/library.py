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
# Arguments and result, in the letters above.
_SIGNATURES = {
    "add": "ppp>p",
    "add_id": "pppp>p",
    "argsort_top_k": "ppi>p",
    "backend_alloc_ctx_tensors_from_buft": "pp>p",
    "backend_buffer_clear": "pi>",
    "backend_buffer_free": "p>",
    "backend_buffer_get_size": "p>z",
    "backend_buffer_set_usage": "pi>",
    "backend_buft_name": "p>s",
    "backend_dev_backend_reg": "p>p",
    "backend_dev_buffer_type": "p>p",
    "backend_dev_by_type": "i>p",
    "backend_dev_description": "p>s",
    "backend_dev_init": "ps>p",
    "backend_dev_memory": "ppp>",
    "backend_dev_supports_op": "pp>b",
    "backend_graph_compute": "pp>i",
    "backend_load_all_from_path": "s>",
    "backend_reg_get_proc_address": "ps>p",
    "backend_reg_name": "p>s",
    "backend_sched_alloc_graph": "pp>b",
    "backend_sched_free": "p>",
    "backend_sched_graph_compute": "pp>i",
    "backend_sched_new": "ppizbb>p",
    "backend_sched_set_eval_callback": "pWp>",
    "backend_tensor_get": "ppzz>",
    "backend_tensor_set": "ppzz>",
    "backend_view_init": "p>i",
    "build_forward_expand": "pp>",
    "concat": "pppi>p",
    "cont": "pp>p",
    "custom_4d": "pillllpipip>p",
    "flash_attn_ext": "pppppfff>p",
    "flash_attn_ext_add_sinks": "pp>",
    "flash_attn_ext_set_prec": "pi>",
    "free": "p>",
    "gallocr_alloc_graph": "pp>b",
    "gallocr_free": "p>",
    "gallocr_get_buffer_size": "pi>z",
    "gallocr_new": "p>p",
    "gated_delta_net": "pppppppl>p",
    "geglu_split": "ppp>p",
    "get_data": "p>p",
    "get_rows": "ppp>p",
    "get_type_traits": "i>p",
    "graph_add_node": "pp>",
    "graph_n_nodes": "p>i",
    "graph_node": "pi>p",
    "graph_overhead_custom": "zb>z",
    "init": "I>p",
    "log_set": "Lp>",
    "mul": "ppp>p",
    "mul_mat": "ppp>p",
    "mul_mat_id": "pppp>p",
    "mul_mat_set_prec": "pi>",
    "new_graph_custom": "pzb>p",
    "new_tensor_3d": "pilll>p",
    "op_desc": "p>s",
    "permute": "ppiiii>p",
    "repeat_4d": "ppllll>p",
    "reshape_4d": "ppllll>p",
    "rms_norm": "ppf>p",
    "rope_ext": "ppppiiiffffff>p",
    "scale": "ppf>p",
    "set_input": "p>",
    "set_output": "p>",
    "set_rows": "pppp>p",
    "sigmoid": "pp>p",
    "silu": "pp>p",
    "soft_max": "pp>p",
    "softplus": "pp>p",
    "ssm_conv": "ppp>p",
    "swiglu_oai": "pppff>p",
    "swiglu_split": "ppp>p",
    "tanh": "pp>p",
    "tensor_overhead": ">z",
    "view_2d": "ppllzz>p",
    "view_3d": "pplllzzz>p",
}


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
    for name, signature in _SIGNATURES.items():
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
