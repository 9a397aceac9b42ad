// Products with F16 and BF16 matrices, in tiles as in quantized.cpp. A tile holds one column after another.

#include <cstring>
#include <vector>

#include "vectors.h"

namespace {

constexpr int TOKENS = 6;

INLINE Floats widen_brain(const Half *at) {
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)), 16);
}

void tile(Tensor *matrix) {
    const int64_t columns = matrix->shape[0];
    std::vector<Half> rows(ROWS * columns);
    for (int64_t first = 0; first < matrix->shape[1]; first += ROWS) {
        Half *tiled = (Half *)matrix->data + first * columns;
        memcpy(rows.data(), tiled, rows.size() * sizeof(Half));
        for (int64_t c = 0; c < columns; c++) UNROLL for (int r = 0; r < ROWS; r++) *tiled++ = rows[r * columns + c];
    }
}

void read_row(const Tensor *matrix, int64_t row, Half *into) {
    const Half *tiled = (const Half *)matrix->data + (row - row % ROWS) * matrix->shape[0] + row % ROWS;
    for (int64_t c = 0; c < matrix->shape[0]; c++) into[c] = tiled[c * ROWS];
}

template <bool BRAIN, int COUNT = TOKENS>
void multiply_tile(int count, float *out, int64_t rows, const Half *tiled, int64_t columns, const float *x, int64_t step) {
    if constexpr (COUNT > 1)
        if (count < COUNT) return multiply_tile<BRAIN, COUNT - 1>(count, out, rows, tiled, columns, x, step);
    Floats totals[COUNT][2] = {};
    for (int64_t c = 0; c < columns; c++, tiled += ROWS) {
        read_ahead(tiled, 1);
        Floats w[2];
        UNROLL for (int h = 0; h < 2; h++) w[h] = BRAIN ? widen_brain(tiled + h * LANES) : widen(tiled + h * LANES);
        UNROLL for (int t = 0; t < COUNT; t++) UNROLL for (int h = 0; h < 2; h++)
            totals[t][h] = fused(w[h], all(x[t * step + c]), totals[t][h]);
    }
    UNROLL for (int t = 0; t < COUNT; t++) UNROLL for (int h = 0; h < 2; h++) ((Floats *)(out + t * rows))[h] = totals[t][h];
}

template <bool BRAIN>
void multiply(Tensor *out, int thread, int threads) {
    const Tensor *matrix = out->inputs[0], *x = out->inputs[1];
    const int64_t columns = matrix->shape[0], rows = matrix->shape[1], step = x->steps[1] / sizeof(float);
    for_each_tile(out, TOKENS, thread, threads, [&](int64_t row, int token, int count) {
        multiply_tile<BRAIN>(count, (float *)out->data + token * rows + row, rows, (const Half *)matrix->data + row * columns,
                             columns, (const float *)x->data + token * step, step);
    });
}

}  // namespace

#define EXPORT_ALL(NAME, BRAIN)                                                                       \
    EXPORT void tile_##NAME(Tensor *matrix) { tile(matrix); }                                         \
    EXPORT void read_row_##NAME(Tensor *matrix, int row, Half *into) { read_row(matrix, row, into); } \
    EXPORT void multiply_##NAME(Tensor *out, int thread, int threads, void *) { multiply<BRAIN>(out, thread, threads); }

EXPORT_ALL(F16, false)
EXPORT_ALL(BF16, true)
