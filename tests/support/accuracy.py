"""Limits on errors, from the errors that were measured on an x86-64 CPU with AVX2. `pytest -s` prints the figures."""

import platform
from pathlib import Path

from tests.support import engine

HEADROOM = 2.5  # for another CPU, which adds up in another order
IS_MEASURED = not engine.ON_GPU and (platform.system(), platform.machine()) == ("Linux", "x86_64")

# Each case at Full against transformers: the median and the largest error of a position. The F16 KV cache sets them,
# so they are the same with our kernels and without.
FULL_ERRORS = {
    "llama-2": (0.00071, 0.0018),
    "llama-3": (0.00063, 0.0018),
    "llama-yarn": (0.00031, 0.00086),
    "mistral": (0.00066, 0.002),
    "mistral-window": (0.00075, 0.0018),
    "ministral": (0.00067, 0.0016),
    "qwen2": (0.00061, 0.0014),
    "qwen2-window": (0.00034, 0.00086),
    "qwen3": (0.0005, 0.0012),
    "qwen3-moe": (0.00054, 0.0014),
    "qwen3-moe-mixed": (0.00046, 0.00092),
    "gemma-3": (0.00049, 0.00096),
    "gemma-3-scaled": (0.00066, 0.0012),
    "phi-3": (0.0007, 0.0014),
    "phi-3-long": (0.0011, 0.0027),
    "gpt-oss": (0.00057, 0.0018),
    "qwen3.5": (4.1e-05, 0.00022),
    "qwen3.5-moe": (5.1e-05, 0.00027),
    "gemma-4-moe": (0.00042, 0.00097),
    "gemma-4-shared": (0.00057, 0.0012),
    "ministral-3": (0.00078, 0.0024),
    "mixtral": (0.00068, 0.0019),
    "granite": (0.00033, 0.00062),
    "qwen3-vl": (0.00045, 0.0011),
    "qwen3-vl-moe": (0.00051, 0.0011),
    "qwen3-next": (6.5e-05, 0.00028),
    "qwen3.8-flash-next": (4.2e-05, 0.00056),
    "nemotron-h": (2.7e-05, 9.6e-05),
    "nemotron-3-nano": (2.1e-05, 8.2e-05),
    "nemotron-3-super": (2.6e-05, 0.00011),
    "glm-4.5": (0.00021, 0.00065),
    "deepseek-v3": (0.00047, 0.0014),
    "deepseek-v4": (9.5e-05, 0.0004),
    "glm-4.7-flash": (0.00067, 0.0025),
    "mistral-small-4": (0.00055, 0.0022),
    "glm-5.3-flash": (9.3e-05, 0.00036),
    "minimax-m2": (0.00038, 0.00082),
    "gemma-4-unified": (0.0005, 0.0012),
}
# The median error of each case at Int8, with our kernels and without.
INT8_ERRORS = {
    "llama-2": (0.037, 0.054),
    "llama-3": (0.039, 0.051),
    "llama-yarn": (0.019, 0.027),
    "mistral": (0.039, 0.049),
    "mistral-window": (0.043, 0.055),
    "ministral": (0.039, 0.052),
    "qwen2": (0.029, 0.039),
    "qwen2-window": (0.02, 0.029),
    "qwen3": (0.03, 0.041),
    "qwen3-moe": (0.034, 0.04),
    "qwen3-moe-mixed": (0.027, 0.033),
    "gemma-3": (0.022, 0.028),
    "gemma-3-scaled": (0.028, 0.039),
    "phi-3": (0.037, 0.05),
    "phi-3-long": (0.056, 0.072),
    "gpt-oss": (0.032, 0.041),
    "qwen3.5": (0.045, 0.063),
    "qwen3.5-moe": (0.05, 0.064),
    "gemma-4-moe": (0.022, 0.027),
    "gemma-4-shared": (0.023, 0.031),
    "ministral-3": (0.043, 0.057),
    "mixtral": (0.044, 0.051),
    "granite": (0.024, 0.033),
    "qwen3-vl": (0.03, 0.04),
    "qwen3-vl-moe": (0.036, 0.042),
    "qwen3-next": (0.055, 0.07),
    "qwen3.8-flash-next": (0.032, 0.044),
    "nemotron-h": (0.022, 0.028),
    "nemotron-3-nano": (0.022, 0.027),
    "nemotron-3-super": (0.022, 0.027),
    "glm-4.5": (0.025, 0.032),
    "deepseek-v3": (0.038, 0.049),
    "deepseek-v4": (0.062, 0.081),
    "glm-4.7-flash": (0.047, 0.056),
    "mistral-small-4": (0.041, 0.052),
    "glm-5.3-flash": (0.068, 0.088),
    "minimax-m2": (0.03, 0.033),
    "gemma-4-unified": (0.023, 0.03),
}
# The median error of each case with an Int8 KV cache: the largest of any attention back end.
INT8_CACHE_ERRORS = {
    "llama-2": 0.023,
    "llama-3": 0.021,
    "llama-yarn": 0.0094,
    "mistral": 0.022,
    "mistral-window": 0.024,
    "ministral": 0.022,
    "qwen2": 0.018,
    "qwen2-window": 0.011,
    "qwen3": 0.015,
    "qwen3-moe": 0.014,
    "qwen3-moe-mixed": 0.012,
    "gemma-3": 0.01,
    "gemma-3-scaled": 0.015,
    "phi-3": 0.022,
    "phi-3-long": 0.033,
    "gpt-oss": 0.017,
    "qwen3.5": 0.0014,
    "qwen3.5-moe": 0.0018,
    "gemma-4-moe": 0.01,
    "gemma-4-shared": 0.012,
    "ministral-3": 0.025,
    "mixtral": 0.021,
    "granite": 0.011,
    "qwen3-next": 0.0021,
    "nemotron-h": 0.00098,
    "nemotron-3-super": 0.001,
    "glm-4.5": 0.0064,
    "deepseek-v3": 0.015,
    "mistral-small-4": 0.017,
    "minimax-m2": 0.013,
}
# The median error of a random model in each type against the same values in F32, with our kernels and without.
TYPE_ERRORS = {
    "F32": (0, 0),
    "F16": (9.9e-06, 9.9e-06),  # ggml's own gave 0, which leaves another CPU no room
    "BF16": (2.1e-05, 0.0043),
    "Q8_0": (0.00017, 0.015),
    "Q5_1": (0.0092, 0.0092),
    "Q5_0": (0.016, 0.016),
    "Q4_1": (0.0086, 0.0086),
    "Q4_0": (0.015, 0.016),
    "Q1_0": (0.017, 0.017),
    "Q6_K": (0.028, 0.028),
    "Q5_K": (0.005, 0.005),
    "Q4_K": (0.0058, 0.0058),
    "Q3_K": (0.023, 0.023),
    "Q2_K": (0.014, 0.014),
    "IQ4_NL": (0.013, 0.013),
    "IQ4_XS": (0.024, 0.024),
    "IQ3_S": (0.024, 0.024),
    "IQ3_XXS": (0.025, 0.025),
    "IQ2_S": (0.023, 0.023),
    "IQ2_XS": (0.022, 0.022),
    "IQ2_XXS": (0.025, 0.025),
    "IQ1_M": (0.024, 0.024),
    "IQ1_S": (0.023, 0.023),
    "TQ2_0": (0.017, 0.017),
    "TQ1_0": (0.026, 0.026),
    "MXFP4": (0.013, 0.013),
    "NVFP4": (0.014, 0.014),
}


def by_kernels(with_ours, without):
    """Return the figure for the device as it is now. ggml's own matrix products round their inputs more."""
    return with_ours if engine.device().kernels else without


def assert_near(what, error, measured, at_most):
    """Check an error against what was measured. `at_most` is the limit for GPUs and other unmeasured devices."""
    limit = min(HEADROOM * measured, at_most) if IS_MEASURED else at_most
    print(f"{what}: {error:.2g}, limit {limit:.2g}")
    assert error <= limit


def assert_rounding_near(what, error, measured, at_most):
    """Check a difference that comes only from a few values which happen to round the other way.

    Other vector instructions round other values, which changed one such figure 40 times over. So the measurement holds
    only for the variant of ggml that it was taken on, and any other gets `at_most`.
    """
    engine.device()  # loads ggml
    is_same_variant = IS_MEASURED and "libggml-cpu-haswell" in Path("/proc/self/maps").read_text()
    assert_near(what, error, measured if is_same_variant else at_most, at_most)
