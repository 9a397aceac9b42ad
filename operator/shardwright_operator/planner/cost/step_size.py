"""The sizes that a plan's step may have. A GPU needs hundreds of tokens to prefill at full speed; a CPU does not."""

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.model.profile import ModelProfile
from shardwright.protocol.wire import MAX_BODY_BYTES

GPU_STEP_TOKENS = (1024, 512)  # largest first. Layers are placed for the last; the others take what memory is left
_ACTIVATION_BYTES = MAX_BODY_BYTES * 3 // 4  # of a frame. The rest is for its batch entries and their token masks


def gpu_step_sizes(profile: ModelProfile) -> list[int]:
    """Returns the sizes for a plan with a GPU, largest first. They shrink until a step's activations fit a frame."""
    most = GPU_STEP_TOKENS[0]
    while most > CPU_STEP_TOKENS and most * profile.link_bytes_per_token > _ACTIVATION_BYTES:
        most //= 2
    return list(dict.fromkeys(min(tokens, most) for tokens in GPU_STEP_TOKENS))
