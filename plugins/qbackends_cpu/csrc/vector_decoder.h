/* The decoder's float kernels, written once for every instruction set. Defines FLOAT_KERNELS.
 * Sums are kept in 16 lanes whatever the width of a register, so all give the same bits. */
#include "decoder.h"
#include "vector_io.h"

#define EACH_PART UNROLL for (int v = 0; v < VECTORS; v++)

INLINE floats every(float value) { return (floats)spread(qb_to_bits(value)); }
INLINE floats absolute(floats x) { return (floats)((words)x & 0x7fffffff); }
INLINE floats load(const float *from) { return (floats)load_words(from); }
INLINE void store(float *to, floats values) { store_words(to, (words)values); }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)(((ints)yes & mask) | ((ints)no & ~mask));
}

INLINE ints counting_from(int32_t first) {
    static const int32_t count[PANEL] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load_words(count) + first;
}

/* Elements from `at` on of a row of `width`, with zeros past its end. */
INLINE floats load_within(const void *row, int64_t at, int64_t width, int64_t dtype) {
    if (__builtin_expect(at + LANES <= width, 1)) return load_floats(row, at, dtype);
    float tail[LANES] = {0};
    for (int64_t k = at; k < width; k++) tail[k - at] = qb_load(row, k, dtype);
    return load(tail);
}

INLINE void store_within(float *row, int64_t at, int64_t width, floats values) {
    if (__builtin_expect(at + LANES <= width, 1)) return store(row + at, values);
    float tail[LANES];
    store(tail, values);
    for (int64_t k = at; k < width; k++) row[k] = tail[k - at];
}

typedef float quarter __attribute__((vector_size(16)));

INLINE float sum_lanes(const floats parts[VECTORS]) {
    quarter q[4];
    memcpy(q, parts, sizeof q);
    const quarter sum = (q[0] + q[2]) + (q[1] + q[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* e^x for x <= 0, within 3 units in the last place. Under e^-64 it is 0, which keeps subnormal
 * numbers, and their cost, out of what follows. */
INLINE floats exponential(floats x) {
    const floats shifted = multiply_add(x, every(1.44269504f), every(0x1.8p23f + 127));
    const floats n = shifted - (0x1.8p23f + 127);
    floats r = multiply_add(n, every(-0.693359375f), x);
    r = multiply_add(n, every(2.12194440e-4f), r);
    floats p = multiply_add(every(1.0f / 720), r, every(1.0f / 120));
    p = multiply_add(p, r, every(1.0f / 24));
    p = multiply_add(p, r, every(1.0f / 6));
    p = multiply_add(p, r, every(0.5f));
    p = multiply_add(p, r, every(1));
    p = multiply_add(p, r, every(1));
    return (floats)((ints)(p * (floats)((words)shifted << 23)) & ~(x < -64));
}

INLINE floats sigmoid(floats x) {
    const floats e = exponential(-absolute(x));
    return choose(x < 0, e, every(1)) / (1 + e);
}

INLINE floats hyperbolic_tangent(floats x) {
    const floats e = exponential(-2 * absolute(x)), size = (1 - e) / (1 + e);
    return choose(x < 0, -size, size);
}

/* The normal distribution function, by Abramowitz and Stegun's 7.1.26. */
INLINE floats normal_below(floats x) {
    const floats z = absolute(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    floats p = multiply_add(every(1.061405429f), t, every(-1.453152027f));
    p = multiply_add(p, t, every(1.421413741f));
    p = multiply_add(p, t, every(-0.284496736f));
    p = multiply_add(p, t, every(0.254829592f));
    const floats tail = 0.5f * p * t * exponential(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

static TARGET void activate(qb_activation kind, const float *x, const float *times, float *y,
                            int64_t width) {
    for (int64_t at = 0; at < width; at += LANES) {
        floats a = load_within(x, at, width, FLOAT32);
        switch (kind) {
        case SILU: a *= sigmoid(a); break;
        case GELU: a *= normal_below(a); break;
        case GELU_TANH: a *= sigmoid(1.59576912f * (a + 0.044715f * a * a * a)); break;
        case RELU: a = choose(a < 0, every(0), a); break;
        }
        store_within(y, at, width, times ? a * load_within(times, at, width, FLOAT32) : a);
    }
}

static TARGET void normalize(const qb_norm *norm, const float *x, float *y, int64_t width) {
    floats sums[VECTORS] = {0}, squares[VECTORS] = {0};
    for (int64_t at = 0; norm->is_centered && at < width; at += PANEL)
        EACH_PART sums[v] += load_within(x, at + v * LANES, width, FLOAT32);
    const float mean = sum_lanes(sums) / (float)width;
    for (int64_t at = 0; at < width; at += PANEL) EACH_PART {
        floats a = load_within(x, at + v * LANES, width, FLOAT32) - mean;
        a = choose(counting_from(v * LANES) < (int32_t)(width - at), a, every(0));
        squares[v] = multiply_add(a, a, squares[v]);
    }
    const float factor = 1 / sqrtf(sum_lanes(squares) / (float)width + (float)norm->eps);
    const qb_vector weight = norm->weight, bias = norm->bias;
    const float offset = (float)norm->offset;
    for (int64_t at = 0; at < width; at += LANES) {
        floats a = (load_within(x, at, width, FLOAT32) - mean) * factor;
        a *= offset + load_within(weight.data, at, width, weight.dtype);
        store_within(y, at, width, bias.data ? a + load_within(bias.data, at, width, bias.dtype) : a);
    }
}

/* One head of one token as float16, padded with zeros. Returns its scale. A bfloat16 model's values
 * are rounded to that first, so that its cache can be read as tensors and passed back unchanged. */
static TARGET float compress(const float *x, uint16_t *y, int64_t width, qb_dtype dtype) {
    int32_t peak = 0;
    for (int64_t k = 0; k < width; k++) {
        const int32_t size = (int32_t)(qb_to_bits(x[k]) & 0x7fffffff);
        peak = size > peak ? size : peak;
    }
    if (peak >= 0x7f7f8000) { /* not finite, or not once it is rounded */
        memset(y, 0, (size_t)(2 * qb_padded(width)));
        return NAN;
    }
    const int64_t exponent = (peak >> 23) - 127;
    const int64_t shift = exponent >= -4 && exponent < 15 ? 0 : qb_max(exponent, -32) - 8;
    for (int64_t at = 0; at < qb_padded(width); at += LANES) {
        words a = (words)load_within(x, at, width, FLOAT32);
        if (dtype == BFLOAT16) a = (a + 0x7fff + (a >> 16 & 1)) & 0xffff0000u;
        store_halves(y + at, (floats)a * qb_from_bits((uint32_t)(127 - shift) << 23));
    }
    return qb_from_bits((uint32_t)(127 + shift) << 23);
}

/* y = a @ b, where b is float16 in strips of 16 columns. Strides count elements. */
typedef struct {
    const float *a;
    const uint16_t *b;
    float *y;
    int64_t a_stride, b_stride, strip_stride, y_stride, depth;
    intptr_t ahead; /* the bytes from an element of b to one that is wanted soon */
} half_product;

enum { MOST_STRIPS = 4, SUMS = REGISTERS * 3 / 4 };

INLINE void multiply_strips(const half_product *p, int rows, int strips, int64_t first) {
    floats sums[QUERIES][MOST_STRIPS][VECTORS];
#define EACH_QUERY UNROLL for (int row = 0; row < rows; row++)
#define EACH_STRIP UNROLL for (int s = 0; s < strips; s++)
    EACH_QUERY EACH_STRIP EACH_PART sums[row][s][v] = (floats){0};
    const uint16_t *b = p->b + first * p->strip_stride;
    const float *a = p->a;
#pragma GCC unroll 2
    for (int64_t k = p->depth; k > 0; k--, a++, b += p->b_stride) EACH_STRIP {
        const uint16_t *strip = b + s * p->strip_stride;
        __builtin_prefetch((const void *)((uintptr_t)strip + (uintptr_t)p->ahead), 0, 2);
        floats column[VECTORS];
        EACH_PART column[v] = load_halves(strip + v * LANES);
        EACH_QUERY EACH_PART sums[row][s][v] =
            multiply_add(every(a[row * p->a_stride]), column[v], sums[row][s][v]);
    }
    EACH_QUERY EACH_STRIP EACH_PART
        store(p->y + row * p->y_stride + (first + s) * PANEL + v * LANES, sums[row][s][v]);
}

INLINE void multiply_rows(const half_product *p, int rows, int64_t first, int64_t last) {
    const int fit = SUMS / (rows * VECTORS), strips = fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
    for (; strips > 1 && first + strips <= last; first += strips)
        multiply_strips(p, rows, strips, first);
    for (; first < last; first++) multiply_strips(p, rows, 1, first);
}

/* Strips [first, last) of the product. */
static __attribute__((noinline)) TARGET void multiply_halves(half_product p, int64_t rows,
                                                             int64_t first, int64_t last) {
    switch (rows) {
    case 1: return multiply_rows(&p, 1, first, last);
    case 2: return multiply_rows(&p, 2, first, last);
    case 3: return multiply_rows(&p, 3, first, last);
    case 4: return multiply_rows(&p, 4, first, last);
    case 5: return multiply_rows(&p, 5, first, last);
    case 6: return multiply_rows(&p, 6, first, last);
    }
}

/* Turns one query's dots with the keys [low, high), in whole strips, into the weights of their
 * values. Only the tokens [first, last) count; the others may hold anything. */
INLINE void weigh(float *dots, const float *scales, int32_t low, int32_t high, int32_t first,
                  int32_t last, float cap, bool is_whole, qb_mix *mix) {
    floats peaks[VECTORS], totals[VECTORS] = {0};
#define SEEN(at) (is_whole ? ~(ints){0} : (counting_from(at) >= first) & (counting_from(at) < last))
    EACH_PART peaks[v] = every(-INFINITY);
    for (int32_t strip = low; strip < high; strip += PANEL) EACH_PART {
        const int32_t at = strip + v * LANES;
        floats score = load(dots + at) * load(scales + at);
        if (cap) score = cap * hyperbolic_tangent(score / cap);
        store(dots + at, score);
        peaks[v] = choose(SEEN(at) & (score > peaks[v]), score, peaks[v]);
    }
    EACH_PART peaks[0] = choose(peaks[v] > peaks[0], peaks[v], peaks[0]);
    float peak = -INFINITY;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        peak = peaks[0][lane] > peak ? peaks[0][lane] : peak;
    for (int32_t strip = low; strip < high; strip += PANEL) EACH_PART {
        const int32_t at = strip + v * LANES;
        const floats weight = exponential(load(dots + at) - peak);
        totals[v] += (floats)(SEEN(at) & (ints)weight);
        store(dots + at, (floats)(SEEN(at) & (ints)(weight * load(scales + PAGE + at))));
    }
    mix->peak = peak, mix->total = sum_lanes(totals);
}

static TARGET void attend(const qb_lookup *l, qb_mix *mixes) {
    _Alignas(LINE) float weights[QUERIES][PAGE];
    const int64_t width = l->width;
    const uint8_t *keys = l->head, *values = keys + qb_values_at(width);
    const float *scales = (const float *)(keys + qb_scales_at(width));
    const int32_t first = l->first[0], last = l->last[l->count - 1];
    const int32_t low = first / PANEL * PANEL, high = (int32_t)qb_padded(last);
    for (int at = 0; l->next && at < 2 * PAGE; at += LINE / 4) __builtin_prefetch(scales + at);
    const half_product dots = {
        l->queries, (const uint16_t *)keys, weights[0], width, PANEL, PANEL * width, PAGE, width,
        l->next ? values - keys : 0};
    multiply_halves(dots, l->count, low / PANEL, high / PANEL);
    for (int64_t i = 0; i < l->count; i++) {
        qb_mix *mix = qb_mix_at(mixes, i, width);
        if (l->last[i] - l->first[i] == PAGE && !l->cap)
            weigh(weights[i], scales, 0, PAGE, 0, PAGE, 0, true, mix);
        else
            weigh(weights[i], scales, low, high, l->first[i], l->last[i], l->cap, false, mix);
    }
    const half_product mixed = {
        weights[0] + first, (const uint16_t *)values + first * width, mixes->values, PAGE, width,
        PANEL, PANEL + width, last - first, l->next ? (intptr_t)l->next - (intptr_t)values : 0};
    multiply_halves(mixed, l->count, 0, width / PANEL);
}

static TARGET void merge(qb_mix *into, const qb_mix *from, int64_t width) {
    const bool rises = from->peak > into->peak;
    const floats decay = exponential(-absolute(every(from->peak - into->peak)));
    const qb_mix *higher = rises ? from : into, *lower = rises ? into : from;
    into->total = lower->total * decay[0] + higher->total, into->peak = higher->peak;
    for (int64_t at = 0; at < width; at += LANES)
        store(into->values + at,
              multiply_add(load(lower->values + at), decay, load(higher->values + at)));
}

/* A tile of a float layer. Rows and outputs past the end repeat the last one. */
INLINE void dense_tile(const qb_part *part, const float *x, int64_t rows_left, float *y,
                       int64_t stride, int64_t first, int64_t last, int rows, int strips) {
    const int64_t inputs = part->shape.inputs, dtype = part->shape.scale_dtype;
    floats sums[QUERIES][MOST_STRIPS][VECTORS];
    EACH_QUERY EACH_STRIP EACH_PART sums[row][s][v] = (floats){0};
    for (int64_t at = 0; at < inputs; at += PANEL) EACH_PART EACH_STRIP {
        const uint8_t *weights = part->data + qb_min(first + s, last - 1) * inputs * qb_size(dtype);
        const floats w = load_within(weights, at + v * LANES, inputs, dtype);
        EACH_QUERY {
            const float *in = x + qb_min(row, rows_left - 1) * inputs;
            sums[row][s][v] =
                multiply_add(w, load_within(in, at + v * LANES, inputs, FLOAT32), sums[row][s][v]);
        }
    }
    EACH_QUERY EACH_STRIP if (row < rows_left && first + s < last)
        y[row * stride + first + s] = sum_lanes(sums[row][s]);
}

static TARGET void dense(const qb_part *part, const float *x, int64_t rows, float *y,
                         int64_t stride, int64_t first, int64_t last) {
    for (; rows == 1 && first < last; first += 4) dense_tile(part, x, 1, y, stride, first, last, 1, 4);
    for (; first < last; first += 2)
        for (int64_t row = 0; row < rows; row += 3)
            dense_tile(part, x + row * part->shape.inputs, rows - row, y + row * stride, stride,
                       first, last, 3, 2);
}

const qb_float_kernels FLOAT_KERNELS = {normalize, activate, compress, attend, merge, dense};
