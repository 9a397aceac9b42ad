// Products with Q4_K, Q5_K and Q6_K matrices. The input is rounded as ggml rounds it: to 8 bits, 256 values at a time.
//
// A block is two halves of 128 values. Each half is in groups, and each group has a small integer as its scale.

#include "integers.h"

namespace {

constexpr uint32_t bytes_of(uint8_t value) { return value * 0x01010101u; }

// Moves the bits at `from` to `to`, within each byte. The caller masks out what comes in from its neighbors.
INLINE Bits moved(Bits x, int from, int to) { return from > to ? x >> (from - to) : x << (to - from); }

// The sum of the groups of a block, each times its scale. AVX2 multiplies by that as it widens its sums of 16 bits.
#if WIDE_VECTORS
using Scaled = Floats;
INLINE Scaled as_scale(Bits scale) { return to_floats(scale); }
INLINE void add_group(Scaled &block, Bits sum, Scaled scale) { block = fused(to_floats(sum), scale, block); }
INLINE Floats sum_of(Scaled block) { return block; }
#else
using Scaled = Bits;
INLINE Scaled as_scale(Bits scale) { return (scale & 0xffff) | scale << 16; }
INLINE void add_group(Scaled &block, Bits sum, Scaled scale) { add_words(block, sum, scale); }
INLINE Floats sum_of(Scaled block) { return to_floats(block); }
#endif

template <class Format, int COUNT, class Tile, class Input>
INLINE void add_groups(Scaled (*block)[2], const Tile *const *tiles, const Input *const *inputs, ReadAhead &ahead) {
    constexpr int GROUPS = 128 / Format::GROUP;
    EACH(t, COUNT) EACH(v, 2) block[t][v] = Scaled{};
    _Pragma("GCC unroll 1") for (int half = 0; half < 2; half++) EACH(group, GROUPS) {
        asm volatile("" ::: "memory");  // or weights that two groups share would be kept, in registers that we lack
        Bits sums[COUNT][2];
        EACH(t, COUNT) sums[t][0] = sums[t][1] = inputs[t]->start(half * GROUPS + group);
        EACH(chunk, Format::GROUP / 4) {
            const int at = group * Format::GROUP + 4 * chunk;
            if (at % (32 / STRIP_TILES) == 0) ahead.advance<Tile, 8 * STRIP_TILES>();
            Bits codes[2];
            EACH(v, 2) codes[v] = Format::codes(*tiles[v], v, half, at);
            EACH(t, COUNT) {
                const Bits x = spread(inputs[t]->values + 128 * half + at);
                EACH(v, 2) add_bytes(sums[t][v], codes[v], x);
            }
        }
        EACH(v, 2) {
            const Scaled scale = Format::scale(*tiles[v], v, half, group * Format::GROUP);
            EACH(t, COUNT) add_group(block[t][v], sums[t][v], scale);
        }
    }
}

// Q4_K and Q5_K. A weight is scale * group's scale * code - second scale * group's minimum.
// Three chunks have the groups' scales and minimums. Q5_K's fifth bits follow them, and then come the low four.
template <int BITS>
struct WithMinimums {
    static constexpr int BLOCK = 256, TOKENS = WIDE_VECTORS ? 6 : 4;
    static constexpr int GROUP = BITS == 5 && !WIDE_VECTORS ? 16 : 32;  // with more, AVX2's sums would overflow
    static constexpr int FIFTH_BITS = 3, LOW_BITS = BITS == 5 ? 11 : 3;
    // VNNI has room for high nibbles as they lie, 16 times too large.
    static constexpr bool SHIFTS_NIBBLES = BITS == 5 || !WIDE_VECTORS;
    using Tile = TileOf<2, uint32_t, LOW_BITS + 32>;

    struct Input {
        float scale;
        int16_t sums[8];  // of each 32 values, in the order in which `add_block` unpacks the minimums
        int8_t values[BLOCK];

        void round(const float *x) {
            scale = round_values<BLOCK>(x, values);
            constexpr int order[8] = {0, 2, 1, 3, 4, 6, 5, 7};
            EACH(i, 8) sums[i] = ByteSums(values + 32 * order[i], 32).total();
        }
        Bits start(int) const { return Bits{}; }
    };

    INLINE Bits codes(const Tile &tile, int v, int half, int at) {
        const int run = at / 32, chunk = at % 32 / 4, shift = run % 2 * 4;
        const Bits both = tile.bits(v, LOW_BITS + 16 * half + run / 2 * 8 + chunk);
        if (!SHIFTS_NIBBLES) return both & bytes_of(15 << shift);
        const Bits low = both >> shift & bytes_of(15);
        if (BITS == 4) return low;
        const Bits fifth = tile.bits(v, FIFTH_BITS + chunk) >> 4 * half << (4 - run);
        return low | (fifth & bytes_of(16));
    }

    // A half's four scales, or with `kind` 1 its minimums, as bytes. The second half's are in two pieces.
    INLINE Bits six_bits(const Tile &tile, int v, int half, int kind) {
        const Bits first = tile.bits(v, kind);
        if (half == 0) return first & bytes_of(63);
        return (tile.bits(v, 2) >> 4 * kind & bytes_of(15)) | (first >> 2 & bytes_of(48));
    }

    INLINE Scaled scale(const Tile &tile, int v, int half, int at) {
        const Scaled scale = as_scale(six_bits(tile, v, half, 0) >> at / 32 * 8 & 63);
        if constexpr (!SHIFTS_NIBBLES)
            if (at / 32 % 2) return scale / 16;
        return scale;
    }

    template <int COUNT>
    INLINE void add_block(Floats (*totals)[2], const Tile *const *tiles, const Input *const *inputs, ReadAhead &ahead) {
        Scaled block[COUNT][2];
        add_groups<WithMinimums, COUNT>(block, tiles, inputs, ahead);
        EACH(v, 2) {
            Bits minimums[4];
            EACH(i, 4) minimums[i] = six_bits(*tiles[v], v, i / 2, 1) >> i % 2 * 8 & 0x00ff00ff;
            const Floats scale = tiles[v]->scale(v), second_scale = -tiles[v]->scale(v, 1);
            EACH(t, COUNT) {
                Bits below = {};
                EACH(i, 4) add_words(below, minimums[i], spread(inputs[t]->sums + 2 * i));
                const Floats sum = fused(to_floats(below), second_scale, sum_of(block[t][v]) * scale);
                totals[t][v] = fused(sum, all(inputs[t]->scale), totals[t][v]);
            }
        }
    }
};

// A weight is scale * group's scale * (code - 32). The chunks are the low four bits, the high two, and the scales.
struct Q6K {
    static constexpr int BLOCK = 256, GROUP = 16, TOKENS = WIDE_VECTORS ? 6 : 4;
    static constexpr int HIGH_BITS = 32, SCALES = 48;
    using Tile = TileOf<1, uint32_t, SCALES + 4, true>;

    struct Input {
        float scale;
        uint32_t starts[BLOCK / GROUP];
        int8_t values[BLOCK];

        void round(const float *x) {
            scale = round_values<BLOCK>(x, values);
            EACH(i, BLOCK / GROUP) starts[i] = ByteSums(values + GROUP * i, GROUP).start(32);
        }
        Bits start(int group) const { return spread(starts + group); }
    };

    INLINE Bits codes(const Tile &tile, int v, int half, int at) {
        const Bits low = tile.bits(v, 16 * half + at % 64 / 4) >> at / 64 * 4;
        const Bits high = moved(tile.bits(v, HIGH_BITS + 8 * half + at % 32 / 4), at / 32 * 2, 4);
        return (low & bytes_of(15)) | (high & bytes_of(48));
    }

    INLINE Scaled scale(const Tile &tile, int v, int half, int at) {
        const Bits four = tile.bits(v, SCALES + 2 * half + at / 64);
        return as_scale((Bits)((Ints)(four << (24 - at % 64 / GROUP * 8)) >> 24));
    }

    template <int COUNT>
    INLINE void add_block(Floats (*totals)[2], const Tile *const *tiles, const Input *const *inputs, ReadAhead &ahead) {
        Scaled block[COUNT][2];
        add_groups<Q6K, COUNT>(block, tiles, inputs, ahead);
        EACH(v, 2) {
            const Floats scale = tiles[v]->scale(v);
            EACH(t, COUNT) totals[t][v] = fused(sum_of(block[t][v]) * scale, all(inputs[t]->scale), totals[t][v]);
        }
    }
};

}  // namespace

EXPORT_FORMAT(Q4_K, WithMinimums<4>)
EXPORT_FORMAT(Q5_K, WithMinimums<5>)
EXPORT_FORMAT(Q6_K, Q6K)
