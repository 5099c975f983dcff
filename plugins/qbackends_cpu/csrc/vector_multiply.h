/* The vector kernels, written once for every instruction set. Defines the function MULTIPLY.
 *
 * One row decodes each quad in registers and uses it once, at the speed of memory. Several rows
 * decode a chunk into the L1 cache and run tiles of rows over it, at the speed of the multipliers.
 */
#include "vector_io.h"

#ifndef AHEAD
#define AHEAD 2048
#endif
#ifndef HINT
#define HINT 0
#endif

/* What a panel's outputs share within one group. */
typedef struct {
    floats scales[VECTORS];
    words zeros[VECTORS]; /* in both halves of each lane */
} grid;

INLINE grid load_grid(const qb_weight *weight, const uint8_t *panel, int64_t group, int bits) {
    grid out;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        int64_t at = group * PANEL + v * LANES;
        words zeros = weight->shape.has_zeros ? load_bytes(panel + weight->zeros_at + at)
                                              : spread(1u << (bits - 1));
        out.scales[v] = load_floats(panel, at, weight->shape.scale_dtype);
        out.zeros[v] = zeros | zeros << 16;
    }
    return out;
}

/* Quad j of vector v. Only at 3 bits does a code straddle two bytes. */
INLINE words load_quad(const uint8_t *chunk, int bits, int j, int v) {
    const int shift = j * bits % 8, low = bits < 8 - shift ? bits : 8 - shift;
    const uint8_t *from = chunk + j * bits / 8 * LINE + v * sizeof(words);
    words quad = load_words(from) >> shift & ((1u << low) - 1) * 0x01010101u;
    if (low < bits)
        quad |= load_words(from + LINE) << low & ((1u << bits) - (1u << low)) * 0x01010101u;
    return quad;
}

/* A quad as the `kind` vectors that multiply a word of inputs each. */
INLINE void decode(qb_kind kind, words quad, words zeros, const table *levels, words out[4]) {
    if (kind == NARROW) out[0] = quad;
    if (kind == WIDE) wide_operands(quad, zeros, out);
    if (kind == TABLE) look_up(levels, quad, out);
}

INLINE words begin(qb_kind kind, words zeros, const qb_step *step) {
    return kind == NARROW ? narrow_begin(zeros, step->sums) : (words){0};
}

INLINE words add(qb_kind kind, words dot, words operand, uint32_t x) {
    if (kind == NARROW) return narrow_add(dot, operand, x);
    if (kind == WIDE) return wide_add(dot, operand, x);
    return (words)multiply_add((floats)operand, (floats)spread(x), (floats)dot);
}

INLINE floats finish(qb_kind kind, words dot, const qb_step *step, floats scales, floats sum) {
    if (kind == TABLE) return multiply_add((floats)dot, scales, sum);
    ints exact = (ints)(kind == NARROW ? narrow_end(dot) : dot);
    return multiply_add(__builtin_convertvector(exact, floats), step->scale * scales, sum);
}

INLINE void step_one_row(qb_kind kind, int bits, const uint8_t *chunk, const qb_step *step,
                         const grid *group, const table *levels, floats totals[VECTORS]) {
    words dots[VECTORS], second[VECTORS] = {{0}}, operands[4];
    UNROLL for (int v = 0; v < VECTORS; v++) dots[v] = begin(kind, group->zeros[v], step);
    UNROLL for (int j = 0; j < 8; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            decode(kind, load_quad(chunk, bits, j, v), group->zeros[v], levels, operands);
            UNROLL for (int part = 0; part < (int)kind; part++) {
                words *dot = kind == WIDE && part ? &second[v] : &dots[v];
                *dot = add(kind, *dot, operands[part], step->values[8 * part + j]);
            }
        }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (kind == WIDE) dots[v] = wide_turn(dots[v], group->zeros[v], step->sums) + second[v];
        totals[v] = finish(kind, dots[v], step, group->scales[v], totals[v]);
    }
}

INLINE void step_tile(qb_kind kind, int rows, words decoded[4][8][VECTORS], const uint8_t *steps,
                      const grid *group, floats totals[][VECTORS]) {
#define STEP(row) ((const qb_step *)(steps + (row) * qb_step_bytes(kind)))
#define EACH UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < VECTORS; v++)
    words dots[TILE][VECTORS];
    /* Or the compiler keeps `decoded` in registers from tile to tile, and spills the dots. */
    __asm__ volatile("" : : "r"(decoded), "r"(group) : "memory");
    EACH dots[row][v] = begin(kind, group->zeros[v], STEP(row));
    UNROLL for (int i = 0; i < 8 * (int)kind; i++) {
        /* Floats must add in the order of step_one_row. Integers may add in any. */
        const int j = kind == TABLE ? i / 4 : i % 8, part = kind == TABLE ? i % 4 : i / 8;
        if (kind == WIDE && i == 8) {
            EACH dots[row][v] = wide_turn(dots[row][v], group->zeros[v], STEP(row)->sums);
        }
        EACH dots[row][v] =
            add(kind, dots[row][v], decoded[part][j][v], STEP(row)->values[8 * part + j]);
    }
    EACH totals[row][v] = finish(kind, dots[row][v], STEP(row), group->scales[v], totals[row][v]);
#undef EACH
#undef STEP
}

INLINE void step_rows(qb_kind kind, int bits, int64_t rows, const uint8_t *chunk,
                      const uint8_t *steps, const grid *group, const table *levels,
                      floats totals[][VECTORS]) {
    words decoded[4][8][VECTORS], operands[4];
    UNROLL for (int j = 0; j < 8; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            decode(kind, load_quad(chunk, bits, j, v), group->zeros[v], levels, operands);
            UNROLL for (int part = 0; part < (int)kind; part++) decoded[part][j][v] = operands[part];
        }
    }
    int64_t row = 0;
    for (; row + TILE <= rows; row += TILE)
        step_tile(kind, TILE, decoded, steps + row * qb_step_bytes(kind), group, totals + row);
    for (; row + 2 <= rows; row += 2)
        step_tile(kind, 2, decoded, steps + row * qb_step_bytes(kind), group, totals + row);
    if (row < rows)
        step_tile(kind, 1, decoded, steps + row * qb_step_bytes(kind), group, totals + row);
}

/* A prefetch never faults, so it may pass the end of the weight. */
INLINE void prefetch(const uint8_t *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += LINE)
        __builtin_prefetch((const void *)((uintptr_t)from + (uintptr_t)(AHEAD + at)), 0, HINT);
}

INLINE void store_row(const qb_block *block, int64_t row, int64_t panel,
                      const floats totals[VECTORS]) {
    const int64_t outputs = block->weight->shape.outputs, size = qb_size(block->dtype);
    const int64_t left = outputs - panel * PANEL;
    uint8_t tail[PANEL * 4], *y = block->y + (row * outputs + panel * PANEL) * size;
    UNROLL for (int v = 0; v < VECTORS; v++)
        store_floats(left < PANEL ? tail : y, v * LANES, block->dtype,
                     totals[v] * block->restore[row]);
    if (left < PANEL) memcpy(y, tail, (size_t)(left * size));
}

INLINE void multiply_panel(qb_kind kind, int bits, bool one_row, const qb_block *block,
                           int64_t index, const table *levels) {
    const qb_weight *weight = block->weight;
    const int64_t rows = one_row ? 1 : block->rows;
    const uint8_t *panel = weight->data + index * weight->panel_bytes, *steps = block->steps;
    floats totals[MAX_ROWS][VECTORS], single[VECTORS] = {{0}};
    if (!one_row) memset(totals, 0, (size_t)rows * sizeof totals[0]);
    prefetch(panel, weight->codes_at);
    for (int64_t g = 0, start = 0; g < weight->groups; g++, start += weight->shape.group_size) {
        const grid group = load_grid(weight, panel, g, bits);
        const int64_t end = qb_group_end(&weight->shape, start);
        for (int64_t c = (int64_t)((uint64_t)start / CHUNK); c * CHUNK < end; c++) {
            const uint8_t *chunk = panel + weight->codes_at + c * bits * LINE;
            prefetch(chunk, bits * LINE);
            if (one_row)
                step_one_row(kind, bits, chunk, (const qb_step *)steps, &group, levels, single);
            else
                step_rows(kind, bits, rows, chunk, steps, &group, levels, totals);
            steps += rows * qb_step_bytes(kind);
        }
    }
    for (int64_t row = 0; row < rows; row++)
        store_row(block, row, index, one_row ? single : totals[row]);
}

/* A function for each case keeps the compiler's register allocation apart. */
#define KERNEL(name, kind, bits, one_row)                                                          \
    static __attribute__((noinline)) TARGET void name(qb_block *block, int64_t first,              \
                                                      int64_t last) {                              \
        table levels;                                                                              \
        if (kind == TABLE) levels = load_table(block->weight->shape.levels);                       \
        for (int64_t panel = first; panel < last; panel++)                                         \
            multiply_panel(kind, bits, one_row, block, panel, &levels);                            \
    }
#define KERNELS(name, kind, bits)                                                                  \
    KERNEL(name##_row, kind, bits, true) KERNEL(name##_rows, kind, bits, false)

KERNELS(int2, NARROW, 2)
KERNELS(int3, NARROW, 3)
KERNELS(int4, NARROW, 4)
KERNELS(int8, WIDE, 8)
KERNELS(table, TABLE, 4)

void MULTIPLY(qb_block *block, int64_t first, int64_t last) {
    static qb_work *const kernels[9][2] = {
        [0] = {table_row, table_rows}, [2] = {int2_row, int2_rows}, [3] = {int3_row, int3_rows},
        [4] = {int4_row, int4_rows},   [8] = {int8_row, int8_rows},
    };
    const qb_weight *weight = block->weight;
    kernels[weight->kind == TABLE ? 0 : weight->shape.bits][block->rows > 1](block, first, last);
}
