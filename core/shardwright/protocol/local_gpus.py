"""The GPUs of one machine, as ggml lists them for `shardwright run`."""

from shardwright.records import Record

# Which GPU a worker takes, by ggml's name for it, or OFF for none. Unset, it takes the first.
GPU_VARIABLE = "SHARDWRIGHT_GPU"
OFF = "off"


class LocalGpu(Record):
    """One GPU of this machine."""

    name: str  # ggml's: CUDA0, Vulkan1, MTL0
    description: str
    free_bytes: int
    shares_host_memory: bool = False


class LocalGpus(Record):
    """The GPUs that ggml found, or the reason that it found none."""

    found: list[LocalGpu] = []
    why_none: str | None = None
