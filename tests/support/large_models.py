"""Profiles of models at real size, worked out from their shapes."""

from shardwright.api.spec import Precision
from shardwright.model.profile import LayerProfile, ModelProfile

Q4_K_M, Q8_0, BF16 = 4.81, 8.5, 16  # bits for a weight
_BITS_AT = {Precision.FULL: 16, Precision.INT8: 8.5, Precision.INT4: 4.5}


def shaped(bits, layers, hidden, heads, kv_heads, mlp, vocabulary, context, head_dim=128, experts=None, window=None):
    """`experts` is their number and those for a token. With `window`, five of six layers have a sliding window."""

    def sizes(values, least=0):
        return {precision: int(values * min(bits, max(most, least)) / 8) for precision, most in _BITS_AT.items()}

    count, active = experts or (1, 1)
    kv_values = 2 * kv_heads * head_dim
    parameters = hidden * (2 * heads * head_dim + kv_values + 3 * mlp * count)
    layer = LayerProfile(
        weights=sizes(parameters),
        experts=experts and sizes(3 * hidden * mlp * count),
        idle=experts and sizes(3 * hidden * mlp * (count - active)),
        parameters=parameters,
        cache_bytes_per_token=2 * kv_values,
        int8_cache_bytes_per_token=kv_values * 34 // 32,
    )
    windowed = layer.model_copy(update={"window": window})
    table = sizes(hidden * vocabulary, least=8.5)
    return ModelProfile(
        layers=[layer if index % 6 == 5 else windowed for index in range(layers)],
        embedding=table,
        head=table,
        tied=sizes(0),
        staging=sizes(0),
        working_bytes_per_token=4 * (3 * mlp * active + 8 * hidden),
        vocab_size=vocabulary,
        max_seq_len=context,
        link_bytes_per_token=4 * hidden,
    )


def dense_70b(bits):
    return shaped(bits, 80, 8192, 64, 8, 28672, 128_256, 131_072)


def dense_32b(bits):
    return shaped(bits, 64, 5120, 64, 8, 25600, 151_936, 40_960)


def dense_8b(bits):
    return shaped(bits, 32, 4096, 32, 8, 14336, 128_256, 131_072)


def windowed_31b(bits):
    return shaped(bits, 60, 5376, 32, 16, 21504, 262_144, 262_144, head_dim=256, window=1024)


def small_with_many_kv_heads(bits):
    return shaped(bits, 32, 3072, 32, 32, 8192, 32_064, 131_072, head_dim=96)


def experts_30b(bits):
    return shaped(bits, 48, 2048, 32, 4, 768, 151_936, 262_144, experts=(128, 8))


def experts_235b(bits):
    return shaped(bits, 94, 4096, 64, 4, 1536, 151_936, 131_072, experts=(128, 8))
