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

/* Word j gets quad j's inputs; words j and 8 + j if they are WIDE. Returns sums of the inputs. */
INLINE words round_chunk(qb_step *step, qb_kind kind, const floats values[CHUNK_VECTORS],
                         float factor) {
    words sums = {0};
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
        words q[4], out[2];
        UNROLL for (int run = 0; run < 4; run++)
            q[run] = nearest(values[run * RUN_VECTORS + v] * factor);
        sums += q[0] + q[1] + q[2] + q[3];
        if (kind == NARROW) {
            out[0] = (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | q[3] << 24;
        } else {
            wide_words(q, out);
            store_words(step->values + 8 + v * LANES, out[1]);
        }
        store_words(step->values + v * LANES, out[0]);
    }
    return sums;
}

/* Moves one half of a chunk to the first 4 quads, as a halved weight has its codes. */
INLINE void halve(floats values[CHUNK_VECTORS], bool is_second) {
    float moved[CHUNK] = {0};
    UNROLL for (int run = 0; run < 4; run++)
        memcpy(moved + 8 * run, (const uint8_t *)values + 64 * is_second + 16 * run, 16);
    memcpy(values, moved, sizeof moved);
}

INLINE void prepare_span(uint8_t *to, const qb_weight *weight, const qb_span *span,
                         const uint8_t *x, qb_dtype dtype, float gain) {
    const qb_kind kind = weight->kind;
    const int64_t inputs = weight->shape.inputs;
    floats values[SPAN][CHUNK_VECTORS];
    uint32_t peaks[SPAN], peak = 0;
    for (int64_t i = 0; i < span->count; i++) {
        const int64_t base = (span->first + i) * CHUNK;
        load_chunk(values[i], x, base, inputs, dtype);
        if (gain != 1) {
            UNROLL for (int v = 0; v < CHUNK_VECTORS; v++)
                values[i][v] = gain == 0 ? (floats){0} : values[i][v] * gain;
        }
        peaks[i] = largest(magnitudes(values[i]));
        peak = peaks[i] > peak ? peaks[i] : peak;
        if (weight->shape.is_halved)
            halve(values[i], span->group % 2);
        else if (base < span->start || base + CHUNK > span->end)
            keep_only(values[i], span->start - base, span->end - base);
    }
    qb_header *header = (qb_header *)to;
    const float factor = qb_grid(weight->top, qb_from_bits(peak), &header->scale);
    words sums = {0};
    for (int64_t i = 0; i < span->count; i++) {
        qb_step *step = qb_step_at(to, kind, i);
        if (kind == NARROW) {
            uint32_t multiplier = (uint32_t)qb_multiplier(qb_from_bits(peaks[i]) * factor);
            step->multiplier = multiplier * 0x10001;
            sums += round_chunk(step, NARROW, values[i], factor / (float)multiplier) * multiplier;
        } else if (kind == WIDE) {
            sums += round_chunk(step, WIDE, values[i], factor);
        } else {
            UNROLL for (int v = 0; v < CHUNK_VECTORS; v++)
                store_words(step->values + v * LANES, (words)values[i][v]);
        }
    }
    qb_set_sums(header, total(sums));
}

INLINE void prepare_row(qb_block *block, int64_t row, qb_dtype dtype) {
    const qb_shape *shape = &block->weight->shape;
    const qb_kind kind = block->weight->kind;
    const uint8_t *x = block->x + row * shape->inputs * qb_size(dtype);
    words peak = {0};
    for (int64_t base = 0; base < shape->inputs; base += CHUNK) {
        floats values[CHUNK_VECTORS];
        load_chunk(values, x, base, shape->inputs, dtype);
        peak = larger(peak, magnitudes(values));
    }
    const float gain = qb_gain(largest(peak), &block->restore[row]);
    uint8_t *spans = block->spans;
    EACH_SPAN(span, shape) {
        const int64_t bytes = qb_span_bytes(kind, span.count);
        prepare_span(spans + row * bytes, block->weight, &span, x, dtype, gain);
        spans += block->rows * bytes;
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
