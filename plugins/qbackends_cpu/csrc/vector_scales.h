/* Decodes a panel's scales and offsets, which may have two levels, into vectors. */
#include "vector_io.h"

#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++)

/* What a panel's outputs share within one group. */
typedef struct {
    floats scales[VECTORS], offsets[VECTORS];
    words zeros[VECTORS];
} grid;

/* The E4M3 float in the lowest byte of each lane. */
INLINE floats e4m3(words codes) {
    const words size = codes & 127;
    const floats normal = (floats)((size << 20) + (120u << 23)), small = normal + normal - 0x1p-6f;
    const words is_small = (words)((ints)size < 8);
    return (floats)(((words)small & is_small) | ((words)normal & ~is_small) | (codes & 128) << 24);
}

/* Vector v of a group's scales or offsets, as read_factor in layout.c gives them. */
INLINE floats load_factors(const qb_shape *shape, const uint8_t *from, int64_t dtype,
                           const uint8_t *multipliers, int64_t group, int v) {
    if (__builtin_expect(shape->multiplier_type == ONE_LEVEL, 1))
        return load_floats(from, group * PANEL + v * LANES, dtype);
    const floats values = load_floats(from, (group >> shape->block_shift) * PANEL + v * LANES, dtype);
    const uint64_t bits = (uint64_t)shape->multiplier_bits, at = (uint64_t)group * bits;
    const uint8_t *bytes = multipliers + at / 8 * PANEL + v * LANES;
    const words codes =
        (load_bytes(bytes) | load_bytes(bytes + PANEL) << 8) >> (int)(at % 8) & ((1u << bits) - 1);
    if (shape->multiplier_type == E4M3) return values * e4m3(codes);
    if (shape->multiplier_type == E8M0)
        return values * (floats)(codes << 23 | ((words)(codes == 0) & 1u << 22));
    const int32_t middle = shape->multiplier_type == SIGNED ? 1 << (bits - 1) : 0;
    return values * __builtin_convertvector((ints)codes - middle, floats);
}

INLINE void load_offsets(const qb_weight *weight, const uint8_t *panel, int64_t group, grid *out) {
    EACH_VECTOR out->offsets[v] =
        load_factors(&weight->shape, panel + weight->offsets_at, weight->shape.offset_dtype,
                     panel + weight->offset_multipliers_at, group, v);
}

/* Vector v of four groups' factors, from `group` on. At 6 bits, their multipliers are 3 bytes. */
INLINE void load_four(const qb_shape *shape, const uint8_t *from, int64_t dtype,
                      const uint8_t *multipliers, int64_t group, int v, floats out[4][VECTORS]) {
    const floats values = load_floats(from, (group >> shape->block_shift) * PANEL + v * LANES, dtype);
    const uint8_t *bytes = multipliers + group / 4 * 3 * PANEL + v * LANES;
    const words codes =
        load_bytes(bytes) | load_bytes(bytes + PANEL) << 8 | load_bytes(bytes + 2 * PANEL) << 16;
    UNROLL for (int i = 0; i < 4; i++)
        out[i][v] = values * __builtin_convertvector((ints)(codes >> 6 * i & 63), floats);
}

/* The grids of four groups of Q4_K or Q5_K. One at a time, they would take a third of a row's work. */
typedef struct {
    floats scales[4][VECTORS], offsets[4][VECTORS];
} four_grids;

INLINE void load_from_four(const qb_weight *weight, const uint8_t *panel, int64_t group,
                           four_grids *four, grid *out) {
    const qb_shape *shape = &weight->shape;
    if (group % 4 == 0) EACH_VECTOR {
        load_four(shape, panel, shape->scale_dtype, panel + weight->multipliers_at, group, v,
                  four->scales);
        load_four(shape, panel + weight->offsets_at, shape->offset_dtype,
                  panel + weight->offset_multipliers_at, group, v, four->offsets);
    }
    EACH_VECTOR out->scales[v] = four->scales[group & 3][v];
    EACH_VECTOR out->offsets[v] = four->offsets[group & 3][v];
}
