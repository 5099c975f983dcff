/* AVX-512 and VNNI as SIMDe's functions, over real AVX2. qemu cannot run either of them. */
#define QB_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

/* The VEX encodings do what the EVEX ones do. */
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

/* SIMDe 0.7 lacks these conversions, or does not fuse: each is its 256-bit self, twice. */
typedef union {
    simde__m512 floats;
    simde__m512i ints;
    __m256 float_halves[2];
    __m256i int_halves[2];
} qb_halves;

#define QB_LOW(a) _mm256_castsi256_si128(a)
#define QB_HIGH(a) _mm256_extracti128_si256(a, 1)
#define QB_HALF(a, i) ((qb_halves){.floats = (a)}).float_halves[i]
#define QB_FLOATS(low, high) ((qb_halves){.float_halves = {low, high}}).floats
#define QB_INTS(low, high) ((qb_halves){.int_halves = {low, high}}).ints
#define QB_FUSED(a, b, c, i) _mm256_fmadd_ps(QB_HALF(a, i), QB_HALF(b, i), QB_HALF(c, i))

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_fmadd_ps
#define _mm512_cvtph_ps(a) QB_FLOATS(_mm256_cvtph_ps(QB_LOW(a)), _mm256_cvtph_ps(QB_HIGH(a)))
#define _mm512_cvtps_ph(a, mode)                                                                   \
    _mm256_set_m128i(_mm256_cvtps_ph(QB_HALF(a, 1), mode), _mm256_cvtps_ph(QB_HALF(a, 0), mode))
#define _mm512_cvtepu16_epi32(a)                                                                   \
    QB_INTS(_mm256_cvtepu16_epi32(QB_LOW(a)), _mm256_cvtepu16_epi32(QB_HIGH(a)))
#define _mm512_cvtepu8_epi32(a)                                                                    \
    QB_INTS(_mm256_cvtepu8_epi32(a), _mm256_cvtepu8_epi32(_mm_srli_si128(a, 8)))
#define _mm512_fmadd_ps(a, b, c) QB_FLOATS(QB_FUSED(a, b, c, 0), QB_FUSED(a, b, c, 1))
