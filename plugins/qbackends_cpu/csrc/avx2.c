/* AVX2 with FMA and F16C. The other x86 kernels use its `prepare` too. */
#include "qb.h"

#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma,f16c")))
#ifndef TILE
#define TILE 4
#endif
#include "x86_256.h"

/* Stops the compiler from regrouping a chain of integer additions, which spills registers. */
INLINE words pinned(words value) {
    __asm__("" : "+x"(value));
    return value;
}

/* Narrow dots add up in int16 and may wrap on the way. Each half of a lane ends as the sum of 16
 * products (code - zero) * input, at most 16 * 15 * 127 = 30,480, so it ends right. */
INLINE words narrow_begin(words zeros, uint32_t sums) {
    return (words)((shorts)zeros * (shorts)spread(sums));
}

INLINE words narrow_add(words dot, words quad, uint32_t x) {
    shorts pairs = (shorts)_mm256_maddubs_epi16((__m256i)quad, (__m256i)spread(x));
    return pinned((words)((shorts)dot + pairs));
}

INLINE words narrow_end(words dot) {
    return (words)_mm256_madd_epi16((__m256i)dot, _mm256_set1_epi16(1));
}

INLINE words wide_add(words dot, words operand, uint32_t x) {
    return pinned(dot + (words)_mm256_madd_epi16((__m256i)operand, (__m256i)spread(x)));
}

INLINE words nearest(floats values) { return (words)_mm256_cvtps_epi32((__m256)values); }
INLINE words larger(words a, words b) { return (words)_mm256_max_epu32((__m256i)a, (__m256i)b); }

INLINE uint32_t largest(words a) {
    a = larger(a, (words)_mm256_permute2x128_si256((__m256i)a, (__m256i)a, 1));
    a = larger(a, (words)_mm256_shuffle_epi32((__m256i)a, 0x4e));
    return larger(a, (words)_mm256_shuffle_epi32((__m256i)a, 0xb1))[0];
}

INLINE uint32_t total(words a) {
    a += (words)_mm256_permute2x128_si256((__m256i)a, (__m256i)a, 1);
    a += (words)_mm256_shuffle_epi32((__m256i)a, 0x4e);
    return (a + (words)_mm256_shuffle_epi32((__m256i)a, 0xb1))[0];
}

#define PREPARE qb_prepare_avx2
#define MULTIPLY qb_multiply_avx2
#include "vector_multiply.h"
#include "vector_prepare.h"
#endif
