// Products with Q8_0 and Q4_0 matrices, for which ggml on x86 gains little from having several tokens at once.
//
// A matrix is held in tiles of 16 rows whose blocks are interleaved, so that each lane of a vector belongs to one row
// and nothing has to be added across lanes. A token's result is the same whatever else is in the step.

#include <cstring>
#include <vector>

#include "vectors.h"

namespace {

constexpr int BLOCK = 32;
using Vector = __m256i;

INLINE Vector load(const uint8_t *at) { return _mm256_loadu_si256((const Vector *)at); }
INLINE Vector spread(const void *at) { return (Vector)_mm256_broadcast_ss((const float *)at); }
// Or the compiler would multiply everything first, and run out of registers.
INLINE void settle(Vector &sum) { asm("" : "+x"(sum)); }

// Its input is rounded to 16 bits. With 8, each product would need a third instruction to keep it from overflowing.
struct Q8 {
    static constexpr int BYTES = 32, CHUNK = 2, TOKENS = 6, TOP = 32767;

    struct Input {
        float scale;
        int16_t values[BLOCK];

        void set(const Vector *v) {
            for (int i = 0; i < 2; i++)
                _mm256_storeu_si256((Vector *)values + i, _mm256_permute4x64_epi64(_mm256_packs_epi32(v[2 * i], v[2 * i + 1]), 0xd8));
        }
    };

    template <int COUNT>
    INLINE void add_up(Vector (*sums)[2], const uint8_t *weights, const Input *inputs, int64_t step) {
        UNROLL for (int chunk = 0; chunk < BYTES / CHUNK; chunk++) {
            Vector w[2];
            UNROLL for (int h = 0; h < 2; h++)
                w[h] = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)weights + 2 * chunk + h));
            UNROLL for (int t = 0; t < COUNT; t++) {
                const Vector x = spread(inputs[t * step].values + 2 * chunk);
                UNROLL for (int h = 0; h < 2; h++) {
                    const Vector product = _mm256_madd_epi16(w[h], x);
                    settle(sums[t][h] = chunk ? _mm256_add_epi32(sums[t][h], product) : product);
                }
            }
        }
    }
};

// Its weights are stored 8 too high. Sums start that much too low, and then a whole block's fit in 16 bits.
struct Q4 {
    static constexpr int BYTES = 16, CHUNK = 4, TOKENS = 4, TOP = 127;

    struct Input {
        float scale;
        int16_t starts[2];
        int8_t values[BLOCK];

        void set(const Vector *v) {
            const Vector mixed = _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
            _mm256_storeu_si256((Vector *)values, _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
            const Ints sums = (Ints)v[0] + (Ints)v[1] + (Ints)v[2] + (Ints)v[3];
            for (int i = 0; i < 2; i++) starts[i] = -8 * (sums[2 * i] + sums[2 * i + 1] + sums[2 * i + 4] + sums[2 * i + 5]);
        }
    };

    template <int COUNT>
    INLINE void add_up(Vector (*sums)[2], const uint8_t *weights, const Input *inputs, int64_t step) {
        UNROLL for (int t = 0; t < COUNT; t++) sums[t][0] = sums[t][1] = spread(inputs[t * step].starts);
        UNROLL for (int chunk = 0; chunk < BYTES / CHUNK; chunk++) UNROLL for (int high = 0; high < 2; high++) {
            Vector w[2];
            UNROLL for (int h = 0; h < 2; h++) {
                const Vector both = load(weights + 32 * (2 * chunk + h));
                w[h] = (high ? _mm256_srli_epi16(both, 4) : both) & _mm256_set1_epi8(15);
            }
            UNROLL for (int t = 0; t < COUNT; t++) {
                const Vector x = spread(inputs[t * step].values + 16 * high + 4 * chunk);
                UNROLL for (int h = 0; h < 2; h++) settle(sums[t][h] = _mm256_add_epi16(sums[t][h], _mm256_maddubs_epi16(w[h], x)));
            }
        }
        UNROLL for (int t = 0; t < COUNT; t++) UNROLL for (int h = 0; h < 2; h++)
            sums[t][h] = _mm256_madd_epi16(sums[t][h], _mm256_set1_epi16(1));
    }
};

template <class Q>
struct Stored {
    Half scale;
    uint8_t chunks[Q::BYTES / Q::CHUNK][Q::CHUNK];
};

template <class Q>
struct Tiled {
    Half scales[ROWS];
    uint8_t chunks[Q::BYTES / Q::CHUNK][ROWS][Q::CHUNK];
};

template <class Q>
void tile(Tensor *matrix) {
    const int64_t blocks = matrix->shape[0] / BLOCK;
    std::vector<Stored<Q>> rows(ROWS * blocks);
    for (int64_t first = 0; first < matrix->shape[1]; first += ROWS) {
        Tiled<Q> *tiles = (Tiled<Q> *)matrix->data + first / ROWS * blocks;
        memcpy(rows.data(), tiles, blocks * sizeof(Tiled<Q>));
        for (int64_t b = 0; b < blocks; b++)
            for (int r = 0; r < ROWS; r++) {
                tiles[b].scales[r] = rows[r * blocks + b].scale;
                UNROLL for (int c = 0; c < Q::BYTES / Q::CHUNK; c++)
                    memcpy(tiles[b].chunks[c][r], rows[r * blocks + b].chunks[c], Q::CHUNK);
            }
    }
}

template <class Q>
void read_row(const Tensor *matrix, int64_t row, Stored<Q> *into) {
    const int64_t blocks = matrix->shape[0] / BLOCK;
    const Tiled<Q> *tiles = (const Tiled<Q> *)matrix->data + row / ROWS * blocks;
    for (int64_t b = 0; b < blocks; b++) {
        into[b].scale = tiles[b].scales[row % ROWS];
        for (int c = 0; c < Q::BYTES / Q::CHUNK; c++) memcpy(into[b].chunks[c], tiles[b].chunks[c][row % ROWS], Q::CHUNK);
    }
}

template <class Q>
void round_input(Tensor *out, int thread, int threads) {
    const Tensor *x = out->inputs[0];
    const int64_t blocks = x->shape[0] / BLOCK, tokens = x->shape[1];
    for (int64_t token = tokens * thread / threads; token < tokens * (thread + 1) / threads; token++)
        for (int64_t b = 0; b < blocks; b++) {
            const Floats *values = (const Floats *)(x->data + token * x->steps[1]) + 4 * b;
            Vector top = _mm256_setzero_si256(), rounded[4];  // compared as integers, so that a NaN wins
            UNROLL for (int v = 0; v < 4; v++) top = _mm256_max_epi32(top, (Vector)((Ints)values[v] & INT32_MAX));
            top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
            top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4e));
            const float peak = ((Floats)_mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xb1)))[0];
            const Floats factor = all(peak > 1e-30f ? Q::TOP / peak : 0);
            UNROLL for (int v = 0; v < 4; v++) rounded[v] = _mm256_cvtps_epi32(values[v] * factor);
            auto &input = ((typename Q::Input *)out->data)[token * blocks + b];
            input.scale = peak * (1.f / Q::TOP);
            input.set(rounded);
        }
}

template <class Q, int COUNT = Q::TOKENS>
void multiply_tile(int count, float *out, int64_t rows, const Tiled<Q> *tiles, const typename Q::Input *inputs, int64_t blocks) {
    if constexpr (COUNT > 1)
        if (count < COUNT) return multiply_tile<Q, COUNT - 1>(count, out, rows, tiles, inputs, blocks);
    Floats totals[COUNT][2] = {};
    for (int64_t b = 0; b < blocks; b++) {
        read_ahead(tiles + b, sizeof(Tiled<Q>));
        Vector sums[COUNT][2];
        Q::template add_up<COUNT>(sums, tiles[b].chunks[0][0], inputs + b, blocks);
        UNROLL for (int h = 0; h < 2; h++) {
            const Floats scales = widen(tiles[b].scales + h * LANES);
            UNROLL for (int t = 0; t < COUNT; t++)
                totals[t][h] = fused(_mm256_cvtepi32_ps(sums[t][h]), scales * all(inputs[t * blocks + b].scale), totals[t][h]);
        }
    }
    UNROLL for (int t = 0; t < COUNT; t++) UNROLL for (int h = 0; h < 2; h++) ((Floats *)(out + t * rows))[h] = totals[t][h];
}

template <class Q>
void multiply(Tensor *out, int thread, int threads) {
    const Tensor *matrix = out->inputs[0];
    const auto *inputs = (const typename Q::Input *)out->inputs[1]->data;
    const int64_t blocks = matrix->shape[0] / BLOCK, rows = matrix->shape[1];
    for_each_tile(out, Q::TOKENS, thread, threads, [&](int64_t row, int token, int count) {
        multiply_tile<Q>(count, (float *)out->data + token * rows + row, rows,
                         (const Tiled<Q> *)matrix->data + row / ROWS * blocks, inputs + token * blocks, blocks);
    });
}

}  // namespace

#define EXPORT_ALL(NAME, Q)                                                                                     \
    EXPORT int input_bytes_##NAME() { return sizeof(Q::Input); }                                                \
    EXPORT void tile_##NAME(Tensor *matrix) { tile<Q>(matrix); }                                                \
    EXPORT void read_row_##NAME(Tensor *matrix, int row, Stored<Q> *into) { read_row<Q>(matrix, row, into); }   \
    EXPORT void round_##NAME(Tensor *out, int thread, int threads, void *) { round_input<Q>(out, thread, threads); } \
    EXPORT void multiply_##NAME(Tensor *out, int thread, int threads, void *) { multiply<Q>(out, thread, threads); }

EXPORT_ALL(Q8_0, Q8)
EXPORT_ALL(Q4_0, Q4)
