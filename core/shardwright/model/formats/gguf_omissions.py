"""Settings that a GGUF's header should state and does not. Each is either known for certain, or the file is refused.

Old converters left these out, and a default in their place gives a model that loads and answers worse.
"""

from shardwright.errors import UnsupportedModelError
from shardwright.model.formats.gguf import GgufHeader
from shardwright.records import Json

_EPSILON, _ROPE_BASE = "attention.layer_norm_rms_epsilon", "rope.freq_base"
_SCALING_TYPE, _SCALING_FACTOR = "rope.scaling.type", "rope.scaling.factor"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_WINDOW = "attention.sliding_window"
_GROUPS, _GROUPS_USED = "expert_group_count", "expert_group_used_count"
# Before it wrote the first of these, the converter left each head's matrices in one tensor, which it quantized.
_LATENT_SIZES = ("attention.key_length_mla", "attention.value_length_mla", "rope.dimension_count")
_GLM_5_KEYS = ("kda.gate_lower_bound", "expert_weights_scale", "swiglu_clamp_exp", "hyper_connection.epsilon")
# What every published model of an architecture needs, beside the epsilon and RoPE's base.
_REQUIRED = {
    "deepseek2": (*_LATENT_SIZES, _GROUPS, _GROUPS_USED),
    "deepseek4": (
        *(_SCALING_TYPE, _SCALING_FACTOR, _ORIGINAL_CONTEXT, "attention.compress_rope_freq_base"),
        *("expert_weights_scale", "swiglu_clamp_exp", "hyper_connection.epsilon"),
    ),
    "mistral4": (*_LATENT_SIZES, _GROUPS, _GROUPS_USED),
    "glm5-next": _GLM_5_KEYS,
    "glm5next": _GLM_5_KEYS,
    "glm4moe": ("rope.dimension_count",),
    "minimax-m2": ("rope.dimension_count",),
    "nemotron_h_moe": ("expert_weights_norm", "expert_weights_scale"),
    "granite": ("attention.scale", "embedding_scale", "residual_scale", "logit_scale"),
    "gpt-oss": (_SCALING_TYPE, _SCALING_FACTOR, _ORIGINAL_CONTEXT),
    "qwen35": ("rope.dimension_count",),
    "qwen35moe": ("rope.dimension_count",),
    "qwen3next": ("rope.dimension_count",),
    "qwen4exp": ("rope.dimension_count",),
}
_WITHOUT_ROPE = ("nemotron_h", "nemotron_h_moe", "glm5-next", "glm5next")
_SMALL_VOCABULARY = 100_000  # Llama 2, Phi-3 and their kin are below it, and Llama 3 is above
_LLAMA_3_VOCABULARY, _LLAMA_3_BASE, _LLAMA_3_1_CONTEXT = 128256, 500000, 131072
_PHI_3_CONTEXT, _PHI_3_WINDOW, _PHI_3_LONG_CONTEXT = 4096, 2047, 131072
_DEEPSEEK_V3_SIZES = (61, 7168, 256, 129280)  # its layers, hidden size, experts and vocabulary
# The layers and the hidden size of Gemma 3 4B, 12B and 27B.
_SCALED_GEMMA_3_SIZES = ((34, 2560), (48, 3840), (62, 5376))


class _Omissions:
    """One header, and the values that have been found for the keys that it lacks."""

    def __init__(self, source_name: str, header: GgufHeader, architecture: str) -> None:
        self.found: Json = {}
        self._source_name = source_name
        self._header = header
        self._prefix = f"{architecture}."

    def get(self, key: str) -> object:
        return self._header.metadata.get(self._prefix + key, self.found.get(self._prefix + key))

    def assume(self, key: str, value: object) -> None:
        if self.get(key) is None:
            self.found[self._prefix + key] = value

    def require(self, key: str) -> None:
        if self.get(key) is None:
            raise self._refusal(self._prefix + key)

    def require_tensor(self, name: str) -> None:
        if name not in self._header.tensors:
            raise self._refusal(f"the tensor {name}")

    @property
    def vocab_size(self) -> int:
        embedding = self._header.tensors.get("token_embd.weight")
        return embedding.shape[0] if embedding else 0

    @property
    def states_scaling(self) -> bool:
        return any(self.get(key) is not None for key in (_SCALING_TYPE, _SCALING_FACTOR, "rope.scale_linear"))

    def _refusal(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self._source_name} lacks {what}, without which the model would answer wrongly; "
            "use a GGUF that a current llama.cpp converted, or the model's safetensors"
        )


def completed(source_name: str, header: GgufHeader, architecture: str) -> GgufHeader:
    """Return the header with what is known of the settings that it lacks, or raise an error that names one."""
    keys = _Omissions(source_name, header, architecture)
    match architecture:
        case "llama":
            _complete_llama(keys)
        case "phi3":
            _complete_phi3(keys)
        case "gemma3":
            _complete_gemma3(keys)
        case "deepseek2":
            _complete_deepseek2(keys)
        case "deepseek4":
            _complete_deepseek4(keys, header)
        case "mistral4":
            keys.assume("attention.temperature_scale", 0.1)  # Mistral Small 4's, which the converter never writes
        case "gemma4":
            keys.require_tensor("rope_freqs.weight")  # which leaves three quarters of a full layer's head unrotated
        case "nemotron_h" | "nemotron_h_moe":
            keys.assume(_EPSILON, keys.get("attention.layer_norm_epsilon"))
    keys.require(_EPSILON)
    if architecture not in _WITHOUT_ROPE:
        keys.require(_ROPE_BASE)
    for key in _REQUIRED.get(architecture, ()):
        keys.require(key)
    if keys.get(_SCALING_TYPE) == "linear":
        keys.require("rope.scale_linear" if keys.get("rope.scale_linear") else _SCALING_FACTOR)
    return GgufHeader(header.metadata | keys.found, header.tensors)


def _assume_first_rope_base(keys: _Omissions) -> None:
    """The base was not written while it was 10,000 in every model."""
    if keys.vocab_size < _SMALL_VOCABULARY:
        keys.assume(_ROPE_BASE, 10000.0)


def _complete_llama(keys: _Omissions) -> None:
    _assume_first_rope_base(keys)
    # The first files of Llama 3.1 were made before the converter knew its scaling, whose factor differs in 3.2.
    signs = (keys.vocab_size, keys.get(_ROPE_BASE), keys.get("context_length"))
    if signs == (_LLAMA_3_VOCABULARY, _LLAMA_3_BASE, _LLAMA_3_1_CONTEXT) and not keys.states_scaling:
        keys.require_tensor("rope_freqs.weight")


def _complete_phi3(keys: _Omissions) -> None:
    _assume_first_rope_base(keys)
    if keys.get("context_length") == _PHI_3_CONTEXT:
        keys.assume(_WINDOW, _PHI_3_WINDOW)
    if keys.get("context_length") == _PHI_3_LONG_CONTEXT and not keys.states_scaling:
        keys.require_tensor("rope_factors_long.weight")


def _complete_deepseek2(keys: _Omissions) -> None:
    """Most files of DeepSeek V3 and R1 are older than the keys for groups of experts."""
    sizes = (keys.get("block_count"), keys.get("embedding_length"), keys.get("expert_count"), keys.vocab_size)
    if sizes == _DEEPSEEK_V3_SIZES:
        keys.assume(_GROUPS, 8)
        keys.assume(_GROUPS_USED, 4)


def _complete_deepseek4(keys: _Omissions, header: GgufHeader) -> None:
    """Some files state a layer for multi-token prediction, but neither have it nor count it among their blocks."""
    if not any(".nextn." in name for name in header.tensors):
        keys.found["deepseek4.nextn_predict_layers"] = 0


def _complete_gemma3(keys: _Omissions) -> None:
    keys.assume(_EPSILON, 1e-6)
    keys.assume(_ROPE_BASE, 1e6)
    if (keys.get("block_count"), keys.get("embedding_length")) in _SCALED_GEMMA_3_SIZES:
        keys.require(_WINDOW)
        if not keys.states_scaling:
            keys.assume(_SCALING_TYPE, "linear")
            keys.assume(_SCALING_FACTOR, 8.0)
    elif keys.get("vision.block_count") and not keys.states_scaling:
        keys.require(_SCALING_FACTOR)  # Ollama never writes it for a model that sees, and this size is unknown
