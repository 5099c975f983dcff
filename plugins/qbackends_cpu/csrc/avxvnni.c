/* AVX-VNNI: AVX2's vectors, with dot products that add straight into int32. */
#include "qb.h"

#ifdef QB_HAS_AVXVNNI
#define TARGET X86_TARGET("avx2,fma,f16c,avxvnni")
#define TILE 6
#define NARROW_BITS 6
#include "x86_256.h"

INLINE words narrow_add(words partial, words quad, words x) {
    return (words)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)quad, (__m256i)x);
}

INLINE words narrow_end(words partial, words multiplier) { return partial * (multiplier >> 16); }

INLINE words wide_add(words dot, words operand, words x) {
    return (words)_mm256_dpwssd_avx_epi32((__m256i)dot, (__m256i)operand, (__m256i)x);
}

#define MULTIPLY qb_multiply_avxvnni
#include "vector_multiply.h"
#endif
