/* Sizes of the packed layout, and moving codes into and out of it. */
#include "floats.h"

/* Levels that are whole numbers of steps are multiplied as integer codes are. */
static bool describe_levels(qb_weight *weight) {
    const qb_shape *shape = &weight->shape;
    weight->step = shape->has_levels && shape->bits == 8 ? 256 : 1;
    if (!shape->level_bits) return true;
    if (!shape->has_levels || shape->bits != 4 || (shape->level_bits != 5 && shape->level_bits != 8))
        return false;
    weight->step = (float)shape->level_step;
    weight->middle = 1 << (shape->level_bits - 1);
    for (int code = 0; code < 16; code++) {
        const float steps = shape->levels[code] / weight->step;
        if (!(fabsf(steps) < (float)weight->middle)) return false;
        weight->level_codes[code] = (uint8_t)((int)steps + weight->middle);
    }
    return true;
}

static bool may_be_halved(const qb_shape *s) {
    const int64_t type = s->multiplier_type, bits = s->multiplier_bits;
    return s->group_size == 16 && !s->has_zeros &&
           ((s->bits == 2 && type == UNSIGNED && bits == 4 && s->has_offsets) ||
            (s->bits == 6 && type == SIGNED && bits == 8 && !s->has_offsets) ||
            (s->level_bits == 5 && type == E4M3 && bits == 8));
}

bool qb_describe(qb_weight *weight, const qb_shape *shape, const uint8_t *data) {
    /* These bounds keep every size and offset far inside int64. */
    const int64_t most = (int64_t)1 << 40, bits = shape->bits;
    if (shape->inputs < 1 || shape->inputs > most || shape->outputs < 0 || shape->outputs > most ||
        (double)shape->inputs * (double)shape->outputs > 0x1p48 || shape->group_size < 1 ||
        shape->group_size > shape->inputs || !((bits >= 2 && bits <= 6) || bits == 8) ||
        shape->scale_dtype < FLOAT32 || shape->scale_dtype > BFLOAT16 ||
        shape->offset_dtype < FLOAT32 || shape->offset_dtype > BFLOAT16 ||
        (shape->has_levels && ((bits != 4 && bits != 8) || shape->has_offsets)) ||
        (shape->has_zeros && shape->has_offsets) || shape->multiplier_type < ONE_LEVEL ||
        shape->multiplier_type > E4M3 || shape->multiplier_bits < 0 || shape->multiplier_bits > 8 ||
        !shape->multiplier_type != !shape->multiplier_bits || shape->block_shift < 0 ||
        shape->block_shift > 62)
        return false;
    weight->shape = *shape;
    weight->data = data;
    weight->middle = shape->has_offsets ? 0 : 1 << (bits - 1);
    if (!describe_levels(weight) || (shape->is_halved && !may_be_halved(shape))) return false;
    const int64_t width = shape->has_levels ? shape->level_bits : bits;
    weight->kind = !width ? TABLE : width == 8 ? WIDE : NARROW;
    weight->top = width == 8 ? WIDE_TOP : NARROW_TOP * (MULTIPLIER_TOP / (width > 4 ? 4 : 1));
    weight->groups = qb_ceil(shape->inputs, shape->group_size);
    weight->panels = qb_ceil(shape->outputs, PANEL);
    const int64_t cells = (((weight->groups - 1) >> shape->block_shift) + 1) * PANEL;
    const int64_t stream = qb_ceil(weight->groups * shape->multiplier_bits, 32) * 4 * PANEL;
    weight->zeros_at = cells * qb_size(shape->scale_dtype);
    weight->offsets_at = weight->zeros_at + (shape->has_zeros ? weight->groups * PANEL : 0);
    weight->multipliers_at =
        weight->offsets_at + (shape->has_offsets ? cells * qb_size(shape->offset_dtype) : 0);
    weight->offset_multipliers_at = weight->multipliers_at + stream;
    weight->codes_at =
        qb_ceil(weight->offset_multipliers_at + (shape->has_offsets ? stream : 0), LINE) * LINE;
    weight->panel_bytes = weight->codes_at + qb_ceil(shape->inputs, CHUNK) * bits * LINE;
    return true;
}

/* Where a canonical chunk has what a panel's has as this byte of this run. */
static inline int canonical_place(int bits, bool is_halved, int byte, int run) {
    const int piece = is_halved ? bits / 2 : bits;
    return (byte / piece * 4 + run) * piece + byte % piece;
}

static inline void pack_chunk(uint8_t *to, const uint8_t *from, int bits, bool is_halved) {
    for (int byte = 0; byte < bits; byte++) {
        uint8_t word[4];
        for (int run = 0; run < 4; run++)
            word[run] = from[canonical_place(bits, is_halved, byte, run)];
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
    const bool is_halved = weight->shape.is_halved;
    const int64_t row_bytes = qb_ceil(weight->shape.inputs * bits, 32) * 4;
    const int64_t end = qb_min((index + 1) * PANEL, weight->shape.outputs);
    memset(data + index * weight->panel_bytes, 0, (size_t)weight->panel_bytes);
    for (int64_t row = index * PANEL; row < end; row++) {
        const uint8_t *from = packed + row * row_bytes;
        uint8_t *to = data + row / PANEL * weight->panel_bytes + weight->codes_at + row % PANEL * 4;
        for (int64_t at = 0; at < row_bytes; at += 4 * bits, to += bits * LINE) {
            if (row_bytes - at < 4 * bits) {
                uint8_t tail[CHUNK] = {0};
                pack_chunk(to, memcpy(tail, from + at, (size_t)(row_bytes - at)), bits, is_halved);
            } else if (bits == 4 && !is_halved) { /* constant widths unroll */
                pack_chunk(to, from + at, 4, false);
            } else if (bits == 6 && is_halved) {
                pack_chunk(to, from + at, 6, true);
            } else if (bits == 8) {
                pack_chunk(to, from + at, 8, false);
            } else if (!is_halved) {
                pack_chunk(to, from + at, bits, false);
            } else {
                pack_chunk(to, from + at, bits, true);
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

static inline void read_chunk(const qb_weight *weight, const uint8_t *from, int bits,
                              uint8_t codes[CHUNK]) {
    for (int run = 0; run < 4; run++) {
        uint64_t stream = 0;
        for (int byte = 0; byte < bits; byte++)
            stream |= (uint64_t)from[byte * LINE + run] << 8 * byte;
        for (int j = 0; j < 8; j++) {
            const int input = weight->shape.is_halved ? j / 4 * 16 + 4 * run + j % 4 : 8 * run + j;
            codes[input] = stream >> j * bits & ((1u << bits) - 1);
        }
    }
}

/* One output's codes in one chunk, in input order. */
void qb_read_codes(const qb_weight *weight, const uint8_t *panel, int64_t chunk, int lane,
                   uint8_t codes[CHUNK]) {
    const uint8_t *from = panel + weight->codes_at + chunk * weight->shape.bits * LINE + lane * 4;
    switch (weight->shape.bits) {
    case 2: read_chunk(weight, from, 2, codes); break;
    case 3: read_chunk(weight, from, 3, codes); break;
    case 4: read_chunk(weight, from, 4, codes); break;
    case 5: read_chunk(weight, from, 5, codes); break;
    case 6: read_chunk(weight, from, 6, codes); break;
    default: read_chunk(weight, from, 8, codes);
    }
}

static float e4m3(uint32_t code) {
    const uint32_t size = code & 127;
    const float value = size < 8 ? (float)size / 512 : qb_from_bits((size << 20) + (120u << 23));
    return code & 128 ? -value : value;
}

float qb_level(const qb_shape *shape, uint8_t code) {
    return shape->bits == 8 ? e4m3(code) : shape->levels[code];
}

/* A group's scale or offset: the float of its block, times its multiplier if it has one. */
static float read_factor(const qb_shape *shape, const uint8_t *floats, int64_t dtype,
                         const uint8_t *multipliers, int64_t group, int lane) {
    const float value = qb_load(floats, (group >> shape->block_shift) * PANEL + lane, dtype);
    if (shape->multiplier_type == ONE_LEVEL) return value;
    const int64_t bits = shape->multiplier_bits, at = group * bits;
    const uint8_t *from = multipliers + at / 8 * PANEL + lane;
    const int32_t code = (from[0] | from[PANEL] << 8) >> at % 8 & ((1 << bits) - 1);
    switch (shape->multiplier_type) {
    case UNSIGNED: return value * (float)code;
    case SIGNED: return value * (float)(code - (1 << (bits - 1)));
    case E8M0: return value * qb_from_bits(code ? (uint32_t)code << 23 : 1u << 22);
    default: return value * e4m3((uint32_t)code);
    }
}

float qb_read_scale(const qb_weight *weight, const uint8_t *panel, int64_t group, int lane) {
    return read_factor(&weight->shape, panel, weight->shape.scale_dtype,
                       panel + weight->multipliers_at, group, lane);
}

float qb_read_offset(const qb_weight *weight, const uint8_t *panel, int64_t group, int lane) {
    return read_factor(&weight->shape, panel + weight->offsets_at, weight->shape.offset_dtype,
                       panel + weight->offset_multipliers_at, group, lane);
}

/* One dequantized row, rounded as QuantWeight.dequantize rounds it. */
void qb_read_row(const qb_weight *weight, int64_t row, float *out) {
    const qb_shape *shape = &weight->shape;
    const uint8_t *panel = weight->data + row / PANEL * weight->panel_bytes;
    const int lane = (int)(row % PANEL);
    EACH_SPAN(span, shape) {
        float scale = qb_read_scale(weight, panel, span.group, lane);
        int zero = qb_zero(weight, panel, span.group, lane);
        for (int64_t chunk = span.first; chunk < span.first + span.count; chunk++) {
            uint8_t codes[CHUNK];
            qb_read_codes(weight, panel, chunk, lane, codes);
            int64_t base = chunk * CHUNK;
            int64_t first = qb_max(base, span.start), last = qb_min(base + CHUNK, span.end);
            if (shape->has_levels)
                for (int64_t k = first; k < last; k++)
                    out[k] = qb_level(shape, codes[k - base]) * scale;
            else
                for (int64_t k = first; k < last; k++)
                    out[k] = (float)(codes[k - base] - zero) * scale;
            if (shape->has_offsets) {
                const float offset = qb_read_offset(weight, panel, span.group, lane);
                for (int64_t k = first; k < last; k++) out[k] += offset;
            }
        }
    }
}
