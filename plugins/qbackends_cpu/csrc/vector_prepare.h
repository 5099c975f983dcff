/* Rounds rows of inputs into steps, for vectors of up to 8 lanes. Defines the function PREPARE. */
#include "vector_io.h"

enum { RUN_VECTORS = 8 / LANES, CHUNK_VECTORS = CHUNK / LANES };

/* The chunk that starts at input `base`, with zeros past the end of the row. */
INLINE void load_chunk(floats values[CHUNK_VECTORS], const uint8_t *x, int64_t base,
                       int64_t inputs, qb_dtype dtype) {
    uint8_t tail[CHUNK * 4];
    x += base * qb_size(dtype);
    if (__builtin_expect(inputs - base < CHUNK, 0)) {
        memset(tail, 0, sizeof tail);
        x = memcpy(tail, x, (size_t)((inputs - base) * qb_size(dtype)));
    }
    UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) values[v] = load_floats(x, v * LANES, dtype);
}

/* Magnitudes are compared as bits, which puts NaN above inf. */
INLINE words magnitudes(const floats values[CHUNK_VECTORS]) {
    words peak = {0};
    UNROLL for (int v = 0; v < CHUNK_VECTORS; v++)
        peak = larger(peak, (words)values[v] & 0x7fffffff);
    return peak;
}

INLINE void keep_only(floats values[CHUNK_VECTORS], int64_t first, int64_t last) {
    static const int32_t count[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    int32_t low = (int32_t)qb_max(first, 0), high = (int32_t)qb_min(last, CHUNK);
    UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) {
        ints k = (ints)load_words(count) + v * LANES;
        values[v] = (floats)((ints)values[v] & (k >= low) & (k < high));
    }
}

/* NARROW: word j holds quad j's inputs, and `sums` holds the negated sums of the first two runs
 * and of the last two, an int16 each. WIDE: words j and 8 + j hold them, and `sums` their sum. */
INLINE void round_step(qb_step *step, qb_kind kind, const floats values[CHUNK_VECTORS],
                       float peak) {
    float factor = qb_grid(kind, peak, &step->scale);
    words sums = {0};
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
        words q[4], out[2];
        UNROLL for (int run = 0; run < 4; run++)
            q[run] = nearest(values[run * RUN_VECTORS + v] * factor);
        if (kind == NARROW) {
            out[0] = (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | q[3] << 24;
            sums -= q[0] + q[1] + ((q[2] + q[3]) << 16);
        } else {
            wide_words(q, out);
            memcpy(step->values + 8 + v * LANES, &out[1], sizeof(words));
            sums += q[0] + q[1] + q[2] + q[3];
        }
        memcpy(step->values + v * LANES, &out[0], sizeof(words));
    }
    /* A negative low half has borrowed 1 from the high half: give it back. */
    step->sums = kind == NARROW ? (total(sums) + 0x8000) ^ 0x8000 : total(sums);
}

INLINE void prepare_row(qb_block *block, int64_t row, qb_dtype dtype) {
    const qb_shape *shape = &block->weight->shape;
    const qb_kind kind = block->weight->kind;
    const int64_t inputs = shape->inputs, stride = block->rows * qb_step_bytes(kind);
    const uint8_t *x = block->x + row * inputs * qb_size(dtype);
    floats values[CHUNK_VECTORS];
    words row_peak = {0};
    for (int64_t base = 0; base < inputs; base += CHUNK) {
        load_chunk(values, x, base, inputs, dtype);
        row_peak = larger(row_peak, magnitudes(values));
    }
    const float gain = qb_gain(largest(row_peak), &block->restore[row]);
    int64_t at = row * qb_step_bytes(kind);
    for (int64_t start = 0; start < inputs; start += shape->group_size) {
        int64_t end = qb_group_end(shape, start);
        for (int64_t base = start / CHUNK * CHUNK; base < end; base += CHUNK, at += stride) {
            qb_step *step = (qb_step *)(block->steps + at);
            load_chunk(values, x, base, inputs, dtype);
            if (gain != 1) {
                UNROLL for (int v = 0; v < CHUNK_VECTORS; v++)
                    values[v] = gain == 0 ? (floats){0} : values[v] * gain;
            }
            words peak = magnitudes(values);
            if (base < start || base + CHUNK > end) keep_only(values, start - base, end - base);
            if (kind == TABLE) {
                UNROLL for (int v = 0; v < CHUNK_VECTORS; v++)
                    memcpy(step->values + v * LANES, &values[v], sizeof(floats));
            } else if (kind == NARROW) {
                round_step(step, NARROW, values, qb_from_bits(largest(peak)));
            } else {
                round_step(step, WIDE, values, qb_from_bits(largest(peak)));
            }
        }
    }
}

TARGET void PREPARE(qb_block *block, int64_t first, int64_t last) {
    for (int64_t row = first; row < last; row++) {
        switch (block->dtype) {
        case FLOAT32: prepare_row(block, row, FLOAT32); break;
        case FLOAT16: prepare_row(block, row, FLOAT16); break;
        case BFLOAT16: prepare_row(block, row, BFLOAT16); break;
        }
    }
}
