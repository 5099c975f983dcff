/* The portable twin: the same arithmetic as the vector kernels, in plain C. */
#include "floats.h"

/* Where the hardware fuses, this twin and the vector kernels agree to the bit. */
#if defined(__FMA__) || defined(__aarch64__)
#define multiply_add fmaf
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

/* Ties to even, for magnitudes under 2^22. */
static inline int32_t nearest(float value) {
    return (int32_t)(qb_to_bits(value + 0x1.8p23f) & 0x7fffff) - 0x400000;
}

static void prepare_step(qb_step *step, qb_kind kind, float values[CHUNK], int64_t first,
                         int64_t last) {
    float peak = 0;
    for (int k = 0; k < CHUNK; k++) {
        peak = fabsf(values[k]) > peak ? fabsf(values[k]) : peak;
        if (k < first || k >= last) values[k] = 0;
    }
    if (kind == TABLE) {
        memcpy(step->values, values, CHUNK * sizeof(float));
        return;
    }
    float factor = qb_grid(kind, peak, &step->scale);
    int8_t narrow[CHUNK];
    int16_t wide[CHUNK];
    for (int k = 0; k < CHUNK; k++) narrow[k] = (int8_t)(wide[k] = nearest(values[k] * factor));
    if (kind == NARROW)
        memcpy(step->values, narrow, sizeof narrow);
    else
        memcpy(step->values, wide, sizeof wide);
}

void qb_prepare_portable(qb_block *block, int64_t first, int64_t last) {
    const qb_shape *shape = &block->weight->shape;
    const int64_t step_bytes = qb_step_bytes(block->weight->kind);
    for (int64_t row = first; row < last; row++) {
        const uint8_t *x = block->x + row * shape->inputs * qb_size(block->dtype);
        uint32_t peak = 0;
        for (int64_t k = 0; k < shape->inputs; k++)
            peak = qb_max(peak, qb_to_bits(qb_load(x, k, block->dtype)) & 0x7fffffff);
        float gain = qb_gain(peak, &block->restore[row]);
        int64_t at = row * step_bytes;
        for (int64_t start = 0; start < shape->inputs; start += shape->group_size) {
            int64_t end = qb_group_end(shape, start);
            for (int64_t base = start / CHUNK * CHUNK; base < end; base += CHUNK) {
                float values[CHUNK] = {0};
                for (int k = 0; gain != 0 && k < qb_min(CHUNK, shape->inputs - base); k++)
                    values[k] = qb_load(x, base + k, block->dtype) * gain;
                prepare_step((qb_step *)(block->steps + at), block->weight->kind, values,
                             start - base, end - base);
                at += block->rows * step_bytes;
            }
        }
    }
}

static void add_integer_step(const qb_block *block, const uint8_t *steps,
                             uint8_t codes[PANEL][CHUNK], const int *zeros, const float *scales,
                             float totals[][PANEL]) {
    const qb_kind kind = block->weight->kind;
    int16_t weights[PANEL][CHUNK], x[CHUNK];
    for (int lane = 0; lane < PANEL; lane++)
        for (int k = 0; k < CHUNK; k++) weights[lane][k] = (int16_t)(codes[lane][k] - zeros[lane]);
    for (int64_t row = 0; row < block->rows; row++) {
        const qb_step *step = (const qb_step *)(steps + row * qb_step_bytes(kind));
        if (kind == WIDE)
            memcpy(x, step->values, sizeof x);
        else
            for (int k = 0; k < CHUNK; k++) x[k] = ((const int8_t *)step->values)[k];
        for (int lane = 0; lane < PANEL; lane++) {
            int32_t dot = 0; /* at most 32 * 255 * 32512, under 2^28 */
#pragma GCC unroll 1 /* or gcc unrolls it before it sees a dot product to vectorize */
            for (int k = 0; k < CHUNK; k++) dot += weights[lane][k] * x[k];
            totals[row][lane] =
                multiply_add((float)dot, step->scale * scales[lane], totals[row][lane]);
        }
    }
}

static void add_table_step(const qb_block *block, const uint8_t *steps,
                           uint8_t codes[PANEL][CHUNK], const float *scales,
                           float totals[][PANEL]) {
    float weights[CHUNK][PANEL], x[CHUNK];
    for (int lane = 0; lane < PANEL; lane++)
        for (int k = 0; k < CHUNK; k++)
            weights[k][lane] = block->weight->shape.levels[codes[lane][k]];
    for (int64_t row = 0; row < block->rows; row++) {
        memcpy(x, ((const qb_step *)(steps + row * qb_step_bytes(TABLE)))->values, sizeof x);
        for (int lane = 0; lane < PANEL; lane++) {
            float dot = 0;
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) /* a quad at a time, as the vector kernels add */
                for (int k = j; k < CHUNK; k += 8) dot = multiply_add(weights[k][lane], x[k], dot);
            totals[row][lane] = multiply_add(dot, scales[lane], totals[row][lane]);
        }
    }
}

static void multiply_panel(const qb_block *block, const uint8_t *panel, float totals[][PANEL]) {
    const qb_weight *weight = block->weight;
    const qb_shape *shape = &weight->shape;
    const uint8_t *steps = block->steps;
    for (int64_t group = 0; group < weight->groups; group++) {
        float scales[PANEL];
        int zeros[PANEL];
        for (int lane = 0; lane < PANEL; lane++) {
            scales[lane] = qb_load(panel, group * PANEL + lane, shape->scale_dtype);
            zeros[lane] = shape->has_zeros ? panel[weight->zeros_at + group * PANEL + lane]
                                           : 1 << (shape->bits - 1);
        }
        int64_t start = group * shape->group_size, end = qb_group_end(shape, start);
        for (int64_t chunk = start / CHUNK; chunk * CHUNK < end; chunk++) {
            uint8_t codes[PANEL][CHUNK];
            for (int lane = 0; lane < PANEL; lane++)
                qb_read_codes(weight, panel, chunk, lane, codes[lane]);
            if (weight->kind == TABLE)
                add_table_step(block, steps, codes, scales, totals);
            else
                add_integer_step(block, steps, codes, zeros, scales, totals);
            steps += block->rows * qb_step_bytes(weight->kind);
        }
    }
}

void qb_multiply_portable(qb_block *block, int64_t first, int64_t last) {
    const qb_weight *weight = block->weight;
    const int64_t outputs = weight->shape.outputs;
    float totals[MAX_ROWS][PANEL];
    for (int64_t panel = first; panel < last; panel++) {
        memset(totals, 0, (size_t)block->rows * sizeof totals[0]);
        multiply_panel(block, weight->data + panel * weight->panel_bytes, totals);
        for (int64_t row = 0; row < block->rows; row++)
            for (int lane = 0; lane < qb_min(PANEL, outputs - panel * PANEL); lane++)
                qb_store(block->y, row * outputs + panel * PANEL + lane, block->dtype,
                         totals[row][lane] * block->restore[row]);
    }
}
