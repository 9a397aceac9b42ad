// Rounding inputs to integers, and multiplying those. AVX-512 has one instruction (VNNI) where AVX2 needs two.
#pragma once

#include "products.h"

INLINE Bits spread(const void *at) {
    uint32_t word;
    memcpy(&word, at, sizeof(word));
    return Bits{} + word;
}

INLINE Floats to_floats(Bits x) { return __builtin_convertvector((Ints)x, Floats); }

// `add_bytes` adds the products of four unsigned and four signed bytes to each lane. With AVX2 a lane is two sums of 16
// bits, one for each pair of bytes. `add_words` does the same for two signed words, and always has 32 bits.
// They are in assembly, or the compiler would multiply everything first and run out of registers.
#if WIDE_VECTORS
INLINE void add_bytes(Bits &sum, Bits codes, Bits x) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
}
INLINE void add_words(Bits &sum, Bits a, Bits b) { asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
INLINE Bits whole_sum(Bits sum) { return sum; }
INLINE Bits widen_bytes(const void *at) { return (Bits)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)at)); }
#else
INLINE void add_bytes(Bits &sum, Bits codes, Bits x) {
    Bits product;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(codes), "x"(x));
}
INLINE void add_words(Bits &sum, Bits a, Bits b) {
    Bits product;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
}
INLINE Bits whole_sum(Bits sum) { return (Bits)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
INLINE Bits widen_bytes(const void *at) { return (Bits)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)at)); }
#endif

// Rounds so many values to the whole range of their new type, and returns their scale.
template <int COUNT, class Integer>
INLINE float round_values(const float *values, Integer *into) {
    constexpr float TOP = sizeof(Integer) == 1 ? INT8_MAX : INT16_MAX;
    Ints top = {};  // compared as integers, so that a NaN wins
    EACH(v, COUNT / LANES) {
        const Ints size = ((const Ints *)values)[v] & INT32_MAX;
        top = size > top ? size : top;
    }
    UNROLL for (int apart = LANES / 2; apart; apart /= 2) {
        const Ints other = __builtin_shuffle(top, LANE ^ apart);
        top = other > top ? other : top;
    }
    const float peak = ((Floats)top)[0];
    const __m256 factor = _mm256_set1_ps(peak > 1e-30f ? TOP / peak : 0);
    EACH(run, COUNT / 32) {
        __m256i v[4], *to = (__m256i *)(into + 32 * run);
        EACH(i, 4) v[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 32 * run + 8 * i) * factor);
        const __m256i words[2] = {_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3])};
        if constexpr (sizeof(Integer) == 1) {
            const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(words[0], words[1]), order));
        } else {
            EACH(i, 2) _mm256_storeu_si256(to + i, _mm256_permute4x64_epi64(words[i], 0xd8));
        }
    }
    return peak * (1 / TOP);
}

// The sums of some rounded values, split as AVX2's `add_bytes` splits them.
struct ByteSums {
    int16_t first, second;

    ByteSums(const int8_t *values, int count) {
        __m128i sums = _mm_setzero_si128();
        for (int at = 0; at < count; at += 16) {
            const __m128i bytes = _mm_loadu_si128((const __m128i *)(values + at));
            sums = _mm_add_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(1), bytes));
        }
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
        const int32_t both = _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1)));
        first = both, second = both >> 16;
    }

    int total() const { return first + second; }

    // For codes that are stored `offset` too high, sums start that much too low. Then AVX2's end within 16 bits.
    uint32_t start(int offset) const {
        if (WIDE_VECTORS) return -offset * total();
        return uint16_t(-offset * first) | uint32_t(-offset * second) << 16;
    }
};
