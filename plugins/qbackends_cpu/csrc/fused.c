/* The small steps between products. They round wherever torch's separate operations do,
 * and so give the same bits. float32 and bfloat16 only. */
#include "floats.h"

#define INLINE static inline __attribute__((always_inline))

/* torch sums a row in 4 vectors of partial sums, and carries them up a level every 16 steps. */
#ifdef __aarch64__
enum { SUM_LANES = 4 };
#else
enum { SUM_LANES = 8 };
#endif
enum { SUM_WIDTH = 4 * SUM_LANES, CARRY = 16, LEVELS = 4 };

/* `value` as a tensor of this dtype would hold it. */
INLINE float held(float value, qb_dtype dtype) {
    if (dtype == FLOAT32) return value;
    const uint32_t bits = qb_to_bits(value), nan = -(uint32_t)(value != value);
    return qb_from_bits(((bits + 0x7fff + (bits >> 16 & 1)) | nan) & 0xffff0000u);
}

INLINE void put(uint8_t *to, int64_t index, qb_dtype dtype, float value) {
    const uint16_t half = (uint16_t)(qb_to_bits(held(value, dtype)) >> 16);
    if (dtype == FLOAT32)
        memcpy(to + 4 * index, &value, 4);
    else
        memcpy(to + 2 * index, &half, 2);
}

INLINE void add_squares(float *restrict sums, const uint8_t *x, int64_t at, int count,
                        qb_dtype dtype) {
#pragma GCC unroll 1 /* or gcc unrolls it before it sees vectors */
    for (int i = 0; i < count; i++)
        sums[i] += qb_load(x, at + i, dtype) * qb_load(x, at + i, dtype);
}

INLINE float sum_of_squares(const uint8_t *x, int64_t width, qb_dtype dtype) {
    float sums[LEVELS][SUM_WIDTH] = {{0}}, total = 0;
    int64_t at = 0;
    for (int64_t step = 1; at + SUM_WIDTH <= width; step++, at += SUM_WIDTH) {
        add_squares(sums[0], x, at, SUM_WIDTH, dtype);
        for (int64_t level = 1, n = step; level < LEVELS && n % CARRY == 0; level++, n /= CARRY)
            for (int i = 0; i < SUM_WIDTH; i++)
                sums[level][i] += sums[level - 1][i], sums[level - 1][i] = 0;
    }
    for (int level = 1; level < LEVELS; level++)
        for (int i = 0; i < SUM_WIDTH; i++) sums[0][i] += sums[level][i];
    for (; at + SUM_LANES <= width; at += SUM_LANES) add_squares(sums[0], x, at, SUM_LANES, dtype);
    for (int i = SUM_LANES; i < SUM_WIDTH; i++) sums[0][i % SUM_LANES] += sums[0][i];
    for (; at < width; at++) add_squares(&total, x, at, 1, dtype);
    for (int i = 0; i < SUM_LANES; i++) total += sums[0][i];
    return total;
}

INLINE void norm_row(qb_dtype dtype, int64_t width, const uint8_t *x, const uint8_t *weight,
                     float eps, uint8_t *restrict y) {
    const float factor = 1 / sqrtf(sum_of_squares(x, width, dtype) / (float)width + eps);
    for (int64_t k = 0; k < width; k++)
        put(y, k, dtype, qb_load(weight, k, dtype) * held(qb_load(x, k, dtype) * factor, dtype));
}

void qb_rms_norm(qb_dtype dtype, int64_t rows, int64_t width, const uint8_t *x,
                 const uint8_t *weight, float eps, uint8_t *y) {
    for (int64_t row = 0; row < rows; row++) {
        const int64_t at = row * width * qb_size(dtype);
        if (dtype == FLOAT32)
            norm_row(FLOAT32, width, x + at, weight, eps, y + at);
        else
            norm_row(BFLOAT16, width, x + at, weight, eps, y + at);
    }
}

INLINE void rotate_row(qb_dtype dtype, int64_t half, const uint8_t *x, const uint8_t *cos,
                       const uint8_t *sin, uint8_t *restrict y) {
#define TIMES(table, k, value) held(qb_load(table, k, dtype) * (value), dtype)
    for (int64_t k = 0; k < half; k++) {
        const float low = qb_load(x, k, dtype), high = qb_load(x, half + k, dtype);
        put(y, k, dtype, TIMES(cos, k, low) + TIMES(sin, k, -high));
        put(y, half + k, dtype, TIMES(cos, half + k, high) + TIMES(sin, half + k, low));
    }
}

void qb_rotate(qb_dtype dtype, const qb_heads *heads, const uint8_t *x, const uint8_t *cos,
               const uint8_t *sin, uint8_t *y) {
    const int64_t size = qb_size(dtype), width = heads->sizes[3];
    const int64_t *from = heads->x_strides, *to = heads->y_strides;
    for (int64_t b = 0; b < heads->sizes[0]; b++)
        for (int64_t t = 0; t < heads->sizes[2]; t++) {
            const int64_t at = ((heads->tables > 1 ? b : 0) * heads->sizes[2] + t) * width * size;
            for (int64_t h = 0; h < heads->sizes[1]; h++) {
                const uint8_t *row = x + (b * from[0] + h * from[1] + t * from[2]) * size;
                uint8_t *out = y + (b * to[0] + h * to[1] + t * to[2]) * size;
                if (dtype == FLOAT32)
                    rotate_row(FLOAT32, width / 2, row, cos + at, sin + at, out);
                else
                    rotate_row(BFLOAT16, width / 2, row, cos + at, sin + at, out);
            }
        }
}

/* y = x * by, where y may be x. */
void qb_times(qb_dtype dtype, int64_t count, const uint8_t *x, const uint8_t *by, uint8_t *y) {
#define EACH(DTYPE, a, sign, b)                                                                    \
    for (int64_t k = 0; dtype == DTYPE && k < count; k++)                                          \
    put(y, k, DTYPE, qb_load(a, k, DTYPE) sign qb_load(b, k, DTYPE))
    EACH(FLOAT32, x, *, by);
    EACH(BFLOAT16, x, *, by);
}

/* y += x */
void qb_plus(qb_dtype dtype, int64_t count, const uint8_t *x, uint8_t *y) {
    EACH(FLOAT32, x, +, y);
    EACH(BFLOAT16, x, +, y);
}
