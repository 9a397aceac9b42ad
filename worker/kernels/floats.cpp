// Products with F32, F16 and BF16 matrices. The input stays in F32.

#include "products.h"

namespace {

enum class Brain : uint16_t {};

INLINE Floats load(const float *at) { return *(const Floats *)at; }
INLINE Floats load(const Half *at) { return widen(at); }
INLINE Floats load(const Brain *at) {
#if WIDE_VECTORS
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)at)), 16);
#else
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)), 16);
#endif
}

template <class Value>
struct Unquantized {
    static constexpr int BLOCK = 4, TOKENS = WIDE_VECTORS ? 8 : 6;
    using Tile = TileOf<0, Value, BLOCK>;

    struct Input {
        float values[BLOCK];
    };

    template <int COUNT>
    INLINE void add_block(Floats (*totals)[2], const Tile *const *tiles, const Input *const *inputs, ReadAhead &ahead) {
        ahead.advance<Tile>();
        EACH(column, BLOCK) {
            Floats weights[2];
            EACH(v, 2) weights[v] = load(tiles[v]->chunks[column] + first_row(v));
            EACH(t, COUNT) EACH(v, 2) totals[t][v] = fused(weights[v], all(inputs[t]->values[column]), totals[t][v]);
        }
    }
};

}  // namespace

EXPORT_FORMAT(F32, Unquantized<float>)
EXPORT_FORMAT(F16, Unquantized<Half>)
EXPORT_FORMAT(BF16, Unquantized<Brain>)
