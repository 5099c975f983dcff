/* Sizes of the packed layout, and moving codes into and out of it. */
#include "floats.h"

bool qb_describe(qb_weight *weight, const qb_shape *shape, const uint8_t *data) {
    /* These bounds keep every size and offset far inside int64. */
    const int64_t most = (int64_t)1 << 40, bits = shape->bits;
    if (shape->inputs < 1 || shape->inputs > most || shape->outputs < 0 || shape->outputs > most ||
        (double)shape->inputs * (double)shape->outputs > 0x1p48 || shape->group_size < 1 ||
        shape->group_size > shape->inputs || !((bits >= 2 && bits <= 4) || bits == 8) ||
        shape->scale_dtype < FLOAT32 || shape->scale_dtype > BFLOAT16 ||
        (shape->has_levels && bits != 4))
        return false;
    weight->shape = *shape;
    weight->data = data;
    weight->kind = shape->has_levels ? TABLE : bits == 8 ? WIDE : NARROW;
    weight->groups = qb_ceil(shape->inputs, shape->group_size);
    weight->panels = qb_ceil(shape->outputs, PANEL);
    weight->zeros_at = weight->groups * PANEL * qb_size(shape->scale_dtype);
    int64_t zeros_bytes = shape->has_zeros ? weight->groups * PANEL : 0;
    weight->codes_at = qb_ceil(weight->zeros_at + zeros_bytes, LINE) * LINE;
    weight->panel_bytes = weight->codes_at + qb_ceil(shape->inputs, CHUNK) * bits * LINE;
    return true;
}

static inline void pack_chunk(uint8_t *to, const uint8_t *from, int bits) {
    for (int byte = 0; byte < bits; byte++) {
        uint8_t word[4];
        for (int run = 0; run < 4; run++) word[run] = from[run * bits + byte];
        memcpy(to + byte * LINE, word, 4);
    }
}

typedef struct {
    const qb_weight *weight;
    uint8_t *data;
    const uint8_t *packed;
} packing;

static void pack_panel(const qb_weight *weight, uint8_t *data, const uint8_t *packed, int64_t index) {
    const int bits = (int)weight->shape.bits;
    const int64_t row_bytes = qb_ceil(weight->shape.inputs * bits, 32) * 4;
    const int64_t end = qb_min((index + 1) * PANEL, weight->shape.outputs);
    memset(data + index * weight->panel_bytes, 0, (size_t)weight->panel_bytes);
    for (int64_t row = index * PANEL; row < end; row++) {
        const uint8_t *from = packed + row * row_bytes;
        uint8_t *to = data + row / PANEL * weight->panel_bytes + weight->codes_at + row % PANEL * 4;
        for (int64_t at = 0; at < row_bytes; at += 4 * bits, to += bits * LINE) {
            if (row_bytes - at < 4 * bits) {
                uint8_t tail[CHUNK] = {0};
                pack_chunk(to, memcpy(tail, from + at, (size_t)(row_bytes - at)), bits);
            } else if (bits == 4) { /* constant widths unroll */
                pack_chunk(to, from + at, 4);
            } else if (bits == 8) {
                pack_chunk(to, from + at, 8);
            } else {
                pack_chunk(to, from + at, bits);
            }
        }
    }
}

static void pack_panels(void *context, int64_t first, int64_t last) {
    const packing *p = context;
    for (int64_t index = first; index < last; index++)
        pack_panel(p->weight, p->data, p->packed, index);
}

/* The first touch of a new page is slow, so each thread takes about a huge page at a time. */
static void lead_packing(qb_team *team, void *context) {
    const qb_weight *weight = ((const packing *)context)->weight;
    qb_share(team, pack_panels, context, weight->panels, qb_ceil(1 << 20, weight->panel_bytes));
}

/* Copies canonical rows of codes into panels, and zeroes the rest of each. */
void qb_pack_codes(const qb_weight *weight, uint8_t *data, const uint8_t *packed, int threads) {
    packing p = {weight, data, packed};
    qb_with_team(lead_packing, &p, threads, (double)(weight->panels * weight->panel_bytes), false);
}

static inline void read_chunk(const uint8_t *from, int bits, uint8_t codes[CHUNK]) {
    for (int run = 0; run < 4; run++) {
        uint64_t stream = 0;
        for (int byte = 0; byte < bits; byte++)
            stream |= (uint64_t)from[byte * LINE + run] << 8 * byte;
        for (int j = 0; j < 8; j++) codes[8 * run + j] = stream >> j * bits & ((1u << bits) - 1);
    }
}

/* One output's codes in one chunk, in input order. */
void qb_read_codes(const qb_weight *weight, const uint8_t *panel, int64_t chunk, int lane,
                   uint8_t codes[CHUNK]) {
    const uint8_t *from = panel + weight->codes_at + chunk * weight->shape.bits * LINE + lane * 4;
    switch (weight->shape.bits) {
    case 2: read_chunk(from, 2, codes); break;
    case 3: read_chunk(from, 3, codes); break;
    case 4: read_chunk(from, 4, codes); break;
    default: read_chunk(from, 8, codes);
    }
}

/* One dequantized row, rounded as QuantWeight.dequantize rounds it. */
void qb_read_row(const qb_weight *weight, int64_t row, float *out) {
    const qb_shape *shape = &weight->shape;
    const uint8_t *panel = weight->data + row / PANEL * weight->panel_bytes;
    const int lane = (int)(row % PANEL);
    EACH_SPAN(span, shape) {
        float scale = qb_load(panel, span.group * PANEL + lane, shape->scale_dtype);
        int zero = qb_zero(weight, panel, span.group, lane);
        for (int64_t chunk = span.first; chunk < span.first + span.count; chunk++) {
            uint8_t codes[CHUNK];
            qb_read_codes(weight, panel, chunk, lane, codes);
            int64_t base = chunk * CHUNK;
            int64_t first = qb_max(base, span.start), last = qb_min(base + CHUNK, span.end);
            if (shape->has_levels)
                for (int64_t k = first; k < last; k++)
                    out[k] = shape->levels[codes[k - base]] * scale;
            else
                for (int64_t k = first; k < last; k++)
                    out[k] = (float)(codes[k - base] - zero) * scale;
        }
    }
}
