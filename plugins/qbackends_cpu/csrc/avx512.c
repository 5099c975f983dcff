/* AVX-512 with VNNI: a panel is one vector. */
#include "qb.h"

#ifdef __x86_64__
#define TARGET X86_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")
#define LANES 16
#define REGISTERS 32
#define TILE 8
#define NARROW_BITS 6
#include "x86.h"

typedef uint16_t lane_shorts __attribute__((vector_size(2 * LANES), aligned(1), may_alias));

INLINE floats load_halves(const void *from) {
    return (floats)_mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE words load_shorts(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE words load_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE void store_halves(void *to, floats values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_shorts(void *to, words values) {
    *(lane_shorts *)to = __builtin_convertvector(values, lane_shorts);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return (floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}

INLINE words narrow_add(words partial, words quad, words x) {
    return (words)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)quad, (__m512i)x);
}

INLINE words narrow_end(words partial, words multiplier) { return partial * (multiplier >> 16); }

INLINE words wide_add(words dot, words operand, words x) {
    return (words)_mm512_dpwssd_epi32((__m512i)dot, (__m512i)operand, (__m512i)x);
}

typedef words table;

INLINE table load_table(const float levels[16]) { return load_words(levels); }

/* The permutation reads only the lowest 4 bits of each lane. */
INLINE void look_up(const table *levels, words quad, words out[4]) {
    UNROLL for (int run = 0; run < 4; run++)
        out[run] = (words)_mm512_permutexvar_epi32((__m512i)(quad >> 8 * run), (__m512i)*levels);
}

INLINE words look_up_bytes(const uint8_t bytes[16], words quad) {
    const __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)bytes));
    return (words)_mm512_shuffle_epi8(all, (__m512i)quad);
}

/* E4M3 over 256: its bits, moved into place, are those of a float16. */
INLINE void fp8_operands(words quad, words out[4]) {
    UNROLL for (int run = 0; run < 4; run++) {
        const words moved = (words)((ints)(quad << (24 - 8 * run)) >> 17) & 0xbf80;
        const lane_shorts halves = __builtin_convertvector(moved, lane_shorts);
        out[run] = (words)load_halves(&halves);
    }
}

#define MULTIPLY qb_multiply_avx512
#define FLOAT_KERNELS qb_floats_avx512
#include "vector_decoder.h"
#include "vector_multiply.h"
#endif
