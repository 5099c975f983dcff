/* AVX2 with FMA and F16C. The other x86 kernels use its `prepare` too. */
#include "qb.h"

#ifdef __x86_64__
#define TARGET X86_TARGET("avx2,fma,f16c")
#define TILE 4
#include "x86_256.h"

/* Each half of a lane adds 16 products in int16: at most 16 * 15 * 127 = 30,480. With 5 bits
 * it can add 8, and with 6 bits 4. */
#define NARROW_BITS 4

INLINE words narrow_add(words partial, words quad, words x) {
    return (words)((shorts)partial + (shorts)_mm256_maddubs_epi16((__m256i)quad, (__m256i)x));
}

INLINE words narrow_end(words partial, words multiplier) {
    return (words)_mm256_madd_epi16((__m256i)partial, (__m256i)multiplier);
}

INLINE words wide_add(words dot, words operand, words x) {
    return dot + (words)_mm256_madd_epi16((__m256i)operand, (__m256i)x);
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
#define FLOAT_KERNELS qb_floats_avx2
#include "vector_decoder.h"
#include "vector_multiply.h"
#include "vector_prepare.h"
#endif
