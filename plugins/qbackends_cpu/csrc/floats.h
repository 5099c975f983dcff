/* Scalar conversions, and the rules for rounding inputs that every instruction set follows. */
#ifndef QB_FLOATS_H
#define QB_FLOATS_H

#include <math.h>

#include "qb.h"

/* Where the hardware fuses, the portable code and the vector kernels agree to the bit. */
#if defined(__FMA__) || defined(__aarch64__)
#define qb_multiply_add fmaf
#else
#define qb_multiply_add(a, b, c) ((a) * (b) + (c))
#endif

static inline float qb_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t qb_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float qb_load(const uint8_t *from, int64_t index, int64_t dtype) {
    if (dtype == FLOAT32) {
        float value;
        memcpy(&value, from + 4 * index, 4);
        return value;
    }
    uint16_t half;
    memcpy(&half, from + 2 * index, 2);
    if (dtype == BFLOAT16) return qb_from_bits((uint32_t)half << 16);
    uint32_t size = half & 0x7fffu, sign = (half & 0x8000u) << 16;
    if (size < 0x400) return qb_from_bits(sign | qb_to_bits((float)size * 0x1p-24f));
    return qb_from_bits(sign | ((size << 13) + ((size < 0x7c00 ? 112u : 224u) << 23)));
}

/* Rounds to nearest, ties to even. */
static inline void qb_store(uint8_t *to, int64_t index, qb_dtype dtype, float value) {
    if (dtype == FLOAT32) {
        memcpy(to + 4 * index, &value, 4);
        return;
    }
    uint32_t bits = qb_to_bits(value), size = bits & 0x7fffffffu, rounded;
    if (size > 0x7f800000u)
        rounded = 0x7fff;
    else if (dtype == BFLOAT16)
        rounded = (size + 0x7fff + (size >> 16 & 1)) >> 16;
    else if (fabsf(value) >= 65520.0f)
        rounded = 0x7c00;
    else if (fabsf(value) < 0x1p-14f) /* a float's last place at 0.5 is a subnormal half's */
        rounded = qb_to_bits(fabsf(value) + 0.5f) - qb_to_bits(0.5f);
    else
        rounded = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint16_t half = (uint16_t)(rounded | (bits >> 16 & 0x8000));
    memcpy(to + 2 * index, &half, 2);
}

/* The power of two that takes a row away from the ends of float32's range, given the bits of its
 * largest magnitude, and the factor that undoes it. A row with NaN or inf gets 0 and NaN. */
static inline float qb_gain(uint32_t peak_bits, float *restore) {
    if (peak_bits >= 0x7f800000u) {
        *restore = NAN;
        return 0;
    }
    float peak = qb_from_bits(peak_bits);
    float gain = peak > 0x1p48f ? 0x1p-64f : peak < 0x1p-32f ? 0x1p64f : 1;
    *restore = 1 / gain;
    return gain;
}

/* The multipliers' limit keeps a span's dot in int32: 128 * 15 * 127 * 8192 < 2^31. So does the
 * WIDE limit: 128 * 255 * 32512 < 2^31. That grid refines int8's, and both its bytes fit int8. */
enum { NARROW_TOP = 127, MULTIPLIER_TOP = 8192, WIDE_TOP = 127 * 256 };

/* The factor that takes a span's inputs to integers, and the scale that undoes it. A span under
 * 2^-100 is less than 2^-68 of its row's peak, or empty, and becomes zeros. */
static inline float qb_grid(float top, float peak, float *scale) {
    bool empty = peak < 0x1p-100f;
    *scale = empty ? 0 : peak / top;
    return empty ? 0 : top / peak;
}

/* The least multiplier that keeps a chunk within NARROW_TOP, given its peak times the factor. */
static inline int32_t qb_multiplier(float peak) {
    int32_t least = (int32_t)(peak * (1.0f / NARROW_TOP) + 0.998f);
    return least < 1 ? 1 : least > MULTIPLIER_TOP ? MULTIPLIER_TOP : least;
}

#endif
