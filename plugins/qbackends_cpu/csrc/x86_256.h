/* What AVX2 and AVX-VNNI share. */
#define LANES 8
#define REGISTERS 16
#include "x86.h"

INLINE floats load_halves(const void *from) {
    return (floats)_mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE words load_shorts(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE words load_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE void store_halves(void *to, floats values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_shorts(void *to, words values) {
    __m128i high = _mm256_extracti128_si256((__m256i)values, 1);
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values), high));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return (floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
}

/* Byte b of every level, for a byte shuffle to look up. */
typedef struct {
    __m256i bytes[4];
} table;

INLINE table load_table(const float levels[16]) {
    uint8_t bytes[4][32];
    for (int b = 0; b < 4; b++)
        for (int code = 0; code < 32; code++)
            bytes[b][code] = (uint8_t)(qb_to_bits(levels[code % 16]) >> 8 * b);
    table out;
    memcpy(&out, bytes, sizeof out);
    return out;
}

INLINE void look_up(const table *levels, words quad, words out[4]) {
    const words by_run = {0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703,
                          0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703};
    __m256i codes = _mm256_shuffle_epi8((__m256i)quad, (__m256i)by_run), b[4];
    UNROLL for (int i = 0; i < 4; i++) b[i] = _mm256_shuffle_epi8(levels->bytes[i], codes);
    __m256i low = _mm256_unpacklo_epi8(b[0], b[1]), high = _mm256_unpacklo_epi8(b[2], b[3]);
    out[0] = (words)_mm256_unpacklo_epi16(low, high);
    out[1] = (words)_mm256_unpackhi_epi16(low, high);
    low = _mm256_unpackhi_epi8(b[0], b[1]), high = _mm256_unpackhi_epi8(b[2], b[3]);
    out[2] = (words)_mm256_unpacklo_epi16(low, high);
    out[3] = (words)_mm256_unpackhi_epi16(low, high);
}

INLINE words look_up_bytes(const uint8_t bytes[16], words quad) {
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)bytes));
    return (words)_mm256_shuffle_epi8(both, (__m256i)quad);
}

/* E4M3 over 256: its bits, moved into place, are those of a float16. */
INLINE void fp8_operands(words quad, words out[4]) {
    const words by_run = {0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703,
                          0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703};
    const __m256i runs = _mm256_permutevar8x32_epi32(
        _mm256_shuffle_epi8((__m256i)quad, (__m256i)by_run), (__m256i)(words){0, 4, 1, 5, 2, 6, 3, 7});
    const __m256i zero = _mm256_setzero_si256();
    const __m256i high[2] = {_mm256_unpacklo_epi8(zero, runs), _mm256_unpackhi_epi8(zero, runs)};
    UNROLL for (int i = 0; i < 2; i++) {
        const __m256i halves = (__m256i)((shorts)_mm256_srai_epi16(high[i], 1) & 0xbfff);
        out[i] = (words)_mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        out[i + 2] = (words)_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
}
