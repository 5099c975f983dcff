/* The portable twin: the same arithmetic as the vector kernels, in plain C. */
#include "floats.h"

/* Ties to even, for magnitudes under 2^22. */
static inline int32_t nearest(float value) {
    return (int32_t)(qb_to_bits(value + 0x1.8p23f) & 0x7fffff) - 0x400000;
}

static float peak_of(const float *values, int64_t count) {
    uint32_t peak = 0;
    for (int64_t k = 0; k < count; k++) {
        uint32_t bits = qb_to_bits(values[k]) & 0x7fffffff;
        peak = bits > peak ? bits : peak;
    }
    return qb_from_bits(peak);
}

static void prepare_span(uint8_t *to, const qb_weight *weight, const qb_span *span, float *values) {
    const qb_kind kind = weight->kind;
    qb_header *header = (qb_header *)to;
    float factor = qb_grid(weight->top, peak_of(values, span->count * CHUNK), &header->scale);
    uint32_t sum = 0;
    for (int64_t i = 0; i < span->count; i++, values += CHUNK) {
        qb_step *step = qb_step_at(to, kind, i);
        int32_t multiplier = kind == NARROW ? qb_multiplier(peak_of(values, CHUNK) * factor) : 1;
        int8_t narrow[CHUNK];
        int16_t wide[CHUNK];
        for (int k = 0; k < CHUNK; k++) {
            int64_t input = (span->first + i) * CHUNK + k;
            if (input < span->start || input >= span->end) values[k] = 0;
            wide[k] = (int16_t)nearest(values[k] * (factor / (float)multiplier));
            narrow[k] = (int8_t)wide[k];
            sum += (uint32_t)(wide[k] * multiplier);
        }
        step->multiplier = (uint32_t)multiplier * 0x10001;
        const void *prepared =
            kind == NARROW ? (void *)narrow : kind == WIDE ? (void *)wide : values;
        memcpy(step->values, prepared, CHUNK * (size_t)kind);
    }
    qb_set_sums(header, sum);
}

void qb_prepare_portable(qb_block *block, int64_t first, int64_t last) {
    const qb_shape *shape = &block->weight->shape;
    const qb_kind kind = block->weight->kind;
    for (int64_t row = first; row < last; row++) {
        const uint8_t *x = block->x + row * shape->inputs * qb_size(block->dtype);
        uint32_t peak = 0;
        for (int64_t k = 0; k < shape->inputs; k++)
            peak = qb_max(peak, qb_to_bits(qb_load(x, k, block->dtype)) & 0x7fffffff);
        float gain = qb_gain(peak, &block->restore[row]);
        uint8_t *spans = block->spans;
        EACH_SPAN(span, shape) {
            float values[SPAN * CHUNK] = {0};
            int64_t base = span.first * CHUNK, bytes = qb_span_bytes(kind, span.count);
            int64_t count = gain == 0 ? 0 : qb_min(span.count * CHUNK, shape->inputs - base);
            for (int64_t k = 0; k < count; k++)
                values[k] = qb_load(x, base + k, block->dtype) * gain;
            prepare_span(spans + row * bytes, block->weight, &span, values);
            spans += block->rows * bytes;
        }
    }
}

static void add_integer_span(const qb_block *block, const uint8_t *panel, const qb_span *span,
                             uint8_t *spans, const float *scales, float totals[][PANEL]) {
    const qb_kind kind = block->weight->kind;
    int16_t weights[SPAN][PANEL][CHUNK], x[CHUNK];
    for (int lane = 0; lane < PANEL; lane++) {
        int zero = qb_zero(block->weight, panel, span->group, lane);
        for (int64_t i = 0; i < span->count; i++) {
            uint8_t codes[CHUNK];
            qb_read_codes(block->weight, panel, span->first + i, lane, codes);
            for (int k = 0; block->weight->shape.level_bits && k < CHUNK; k++)
                codes[k] = block->weight->level_codes[codes[k]];
            for (int k = 0; k < CHUNK; k++) weights[i][lane][k] = (int16_t)(codes[k] - zero);
        }
    }
    for (int64_t row = 0; row < block->rows; row++, spans += qb_span_bytes(kind, span->count)) {
        uint32_t dots[PANEL] = {0};
        for (int64_t i = 0; i < span->count; i++) {
            const qb_step *step = qb_step_at(spans, kind, i);
            if (kind == WIDE)
                memcpy(x, step->values, sizeof x);
            else
                for (int k = 0; k < CHUNK; k++) x[k] = ((const int8_t *)step->values)[k];
            for (int lane = 0; lane < PANEL; lane++) {
                int32_t dot = 0;
#pragma GCC unroll 1 /* or gcc unrolls it before it sees a dot product to vectorize */
                for (int k = 0; k < CHUNK; k++) dot += weights[i][lane][k] * x[k];
                dots[lane] += (uint32_t)dot * (step->multiplier & 0xffff);
            }
        }
        const float scale = ((const qb_header *)spans)->scale;
        for (int lane = 0; lane < PANEL; lane++)
            totals[row][lane] =
                qb_multiply_add((float)(int32_t)dots[lane] * scale, scales[lane], totals[row][lane]);
    }
}

static void add_table_span(const qb_block *block, const uint8_t *panel, const qb_span *span,
                           uint8_t *spans, const float *scales, float totals[][PANEL]) {
    float weights[SPAN][CHUNK][PANEL], x[CHUNK];
    for (int lane = 0; lane < PANEL; lane++)
        for (int64_t i = 0; i < span->count; i++) {
            uint8_t codes[CHUNK];
            qb_read_codes(block->weight, panel, span->first + i, lane, codes);
            for (int k = 0; k < CHUNK; k++)
                weights[i][k][lane] = qb_level(&block->weight->shape, codes[k]) / block->weight->step;
        }
    for (int64_t row = 0; row < block->rows; row++, spans += qb_span_bytes(TABLE, span->count)) {
        float dots[PANEL] = {0};
        for (int64_t i = 0; i < span->count; i++) {
            memcpy(x, qb_step_at(spans, TABLE, i)->values, sizeof x);
            for (int lane = 0; lane < PANEL; lane++)
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) /* a quad at a time, as the vector kernels add */
                    for (int k = j; k < CHUNK; k += 8)
                        dots[lane] = qb_multiply_add(weights[i][k][lane], x[k], dots[lane]);
        }
        for (int lane = 0; lane < PANEL; lane++)
            totals[row][lane] = qb_multiply_add(dots[lane], scales[lane], totals[row][lane]);
    }
}

static void add_offsets(const qb_block *block, const uint8_t *panel, const qb_span *span,
                        const uint8_t *spans, float totals[][PANEL]) {
    const int64_t stride = qb_span_bytes(block->weight->kind, span->count);
    for (int lane = 0; lane < PANEL; lane++) {
        const float offset = qb_read_offset(block->weight, panel, span->group, lane);
        for (int64_t row = 0; row < block->rows; row++) {
            const float sum = ((const qb_header *)(spans + row * stride))->sum;
            totals[row][lane] = qb_multiply_add(sum, offset, totals[row][lane]);
        }
    }
}

static void multiply_panel(const qb_block *block, const uint8_t *panel, float totals[][PANEL]) {
    const qb_weight *weight = block->weight;
    uint8_t *spans = block->spans;
    EACH_SPAN(span, &weight->shape) {
        float scales[PANEL];
        for (int lane = 0; lane < PANEL; lane++)
            scales[lane] = qb_read_scale(weight, panel, span.group, lane);
        if (weight->kind == TABLE)
            add_table_span(block, panel, &span, spans, scales, totals);
        else
            add_integer_span(block, panel, &span, spans, scales, totals);
        if (weight->shape.has_offsets) add_offsets(block, panel, &span, spans, totals);
        spans += block->rows * qb_span_bytes(weight->kind, span.count);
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
                qb_store(block->y, row * block->stride + panel * PANEL + lane, block->dtype,
                         totals[row][lane] * weight->step * block->restore[row]);
    }
}
