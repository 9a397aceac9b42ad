// Products with Q8_0 and Q4_0 matrices, whose blocks have 32 values and one scale.

#include "integers.h"

namespace {

template <int COUNT, class Tile, class Input>
INLINE void add_scaled(Floats (*totals)[2], Bits (*sums)[2], const Tile *const *tiles, const Input *const *inputs) {
    EACH(v, 2) {
        const Floats scale = tiles[v]->scale(v);
        EACH(t, COUNT) totals[t][v] = fused(to_floats(sums[t][v]), scale * all(inputs[t]->scale), totals[t][v]);
    }
}

// Its input is rounded to 16 bits. With 8, AVX2 would need a third instruction to keep each product from overflowing.
struct Q8 {
    static constexpr int BLOCK = 32, TOKENS = 6;
    using Tile = TileOf<1, uint16_t, 16>;

    struct Input {
        float scale;
        int16_t values[BLOCK];

        void round(const float *x) { scale = round_values<BLOCK>(x, values); }
    };

    template <int COUNT>
    INLINE void add_block(Floats (*totals)[2], const Tile *const *tiles, const Input *const *inputs, ReadAhead &ahead) {
        Bits sums[COUNT][2];
        EACH(t, COUNT) EACH(v, 2) sums[t][v] = Bits{};
        EACH(chunk, 16) {
            if (chunk % (8 / STRIP_TILES) == 0) ahead.advance<Tile, 2 * STRIP_TILES>();
            Bits codes[2];
            EACH(v, 2) codes[v] = widen_bytes(tiles[v]->chunks[chunk] + first_row(v));
            EACH(t, COUNT) {
                const Bits x = spread(inputs[t]->values + 2 * chunk);
                EACH(v, 2) add_words(sums[t][v], codes[v], x);
            }
        }
        add_scaled<COUNT>(totals, sums, tiles, inputs);
    }
};

// Its codes are stored 8 too high. The low nibbles are the first 16 values.
struct Q4 {
    static constexpr int BLOCK = 32, TOKENS = WIDE_VECTORS ? 6 : 4;
    using Tile = TileOf<1, uint32_t, 4>;

    struct Input {
        float scale;
        uint32_t start;
        int8_t values[BLOCK];

        void round(const float *x) {
            scale = round_values<BLOCK>(x, values);
            start = ByteSums(values, BLOCK).start(8);
        }
    };

    template <int COUNT>
    INLINE void add_block(Floats (*totals)[2], const Tile *const *tiles, const Input *const *inputs, ReadAhead &ahead) {
        Bits sums[COUNT][2];
        EACH(t, COUNT) sums[t][0] = sums[t][1] = spread(&inputs[t]->start);
        EACH(chunk, 4) EACH(high, 2) {
            if (chunk % (4 / STRIP_TILES) == 0 && !high) ahead.advance<Tile, STRIP_TILES>();
            Bits codes[2];
            EACH(v, 2) codes[v] = tiles[v]->bits(v, chunk) >> 4 * high & 0x0f0f0f0f;
            EACH(t, COUNT) {
                const Bits x = spread(inputs[t]->values + 16 * high + 4 * chunk);
                EACH(v, 2) add_bytes(sums[t][v], codes[v], x);
            }
        }
        EACH(t, COUNT) EACH(v, 2) sums[t][v] = whole_sum(sums[t][v]);
        add_scaled<COUNT>(totals, sums, tiles, inputs);
    }
};

}  // namespace

EXPORT_FORMAT(Q8_0, Q8)
EXPORT_FORMAT(Q4_0, Q4)
