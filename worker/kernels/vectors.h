// The little that the kernels need of ggml and of the processor. They are compiled for AVX2 and for AVX-512.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// How a tensor begins in the ggml version that tools/ggml/source.txt pins. Python checks `data_of` before any use.
struct Tensor {
    int32_t type;
    void *buffer;
    int64_t shape[4];
    size_t steps[4];
    int32_t op, op_settings[16], flags;
    const Tensor *inputs[10], *viewed;
    size_t view_offset;
    char *data;
};

// A file that defines EIGHT_LANES before it includes this one has AVX2's vectors in both libraries.
#if defined(__AVX512F__) && !defined(EIGHT_LANES)
#define WIDE_VECTORS 1
constexpr int LANES = 16, REGISTERS = 32;
#else
#define WIDE_VECTORS 0
constexpr int LANES = 8, REGISTERS = 16;
#endif

using Half = uint16_t;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if WIDE_VECTORS
INLINE Floats all(float x) { return _mm512_set1_ps(x); }
INLINE Floats widen(const Half *at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at)); }
INLINE Floats widen(const int8_t *at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)at)));
}
INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE float total(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float highest(Floats x) { return _mm512_reduce_max_ps(x); }
constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#else
INLINE Floats all(float x) { return _mm256_set1_ps(x); }
INLINE Floats widen(const Half *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)); }
INLINE Floats widen(const int8_t *at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)at)));
}
INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE float total(Floats x) { return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7])); }
INLINE float highest(Floats x) {
    x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
    x = _mm256_max_ps(x, _mm256_permute_ps(x, 0x4e));
    return _mm256_max_ps(x, _mm256_permute_ps(x, 0xb1))[0];
}
constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};
#endif

INLINE Half narrow(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE int lesser(int a, int b) { return a < b ? a : b; }
INLINE int greater(int a, int b) { return a > b ? a : b; }

// 2 to the power of x, for x up to 0. It is 0 where the result would be slow to multiply by, and a NaN stays one.
INLINE Floats power_of_two(Floats x) {
    const Floats rounding = all(0x1.8p23f), shifted = x + rounding;
    const Floats y = (x - (shifted - rounding)) * all(0.69314718f);
    Floats series = all(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLL for (float term : terms) series = fused(series, y, all(term));
    const Floats whole = (Floats)(((Ints)shifted + 127) << 23);
    return x < all(-80) ? all(0) : series * whole;
}
