/* The vector kernels, written once for every instruction set. Defines the function MULTIPLY.
 *
 * A few rows decode each quad in registers and use it at once, at the speed of memory. More rows
 * decode a chunk into the L1 cache and run tiles of rows over it, at the speed of the multipliers.
 */
#include "vector_io.h"

/* What a panel's outputs share within one group. */
typedef struct {
    floats scales[VECTORS];
    words zeros[VECTORS];
} grid;

INLINE grid load_grid(qb_kind kind, int bits, const qb_weight *weight, const uint8_t *panel,
                      int64_t group) {
    grid out;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        int64_t at = group * PANEL + v * LANES;
        out.scales[v] = load_floats(panel, at, weight->shape.scale_dtype);
        out.zeros[v] = weight->shape.has_zeros ? load_bytes(panel + weight->zeros_at + at)
                                               : spread(1u << (bits - 1));
        if (kind == WIDE) out.zeros[v] -= WIDE_OFFSET;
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

/* Quad j as the `kind` vectors that multiply a word of inputs each. */
INLINE void decode(qb_kind kind, int bits, const uint8_t *chunk, int j, const table *levels,
                   words out[][VECTORS]) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        words quad = load_quad(chunk, bits, j, v), parts[4] = {quad};
        if (kind == WIDE) wide_operands(quad, parts);
        if (kind == TABLE) look_up(levels, quad, parts);
        UNROLL for (int part = 0; part < (int)kind; part++) out[part][v] = parts[part];
    }
}

INLINE words add(qb_kind kind, words sums, words operand, words x) {
    if (kind == NARROW) return narrow_add(sums, operand, x);
    if (kind == WIDE) return wide_add(sums, operand, x);
    return (words)multiply_add((floats)operand, (floats)x, (floats)sums);
}

/* How many bytes ahead to prefetch one of several streams, and a lone one. */
enum { NEAR = 512, FAR = 2048 };
enum { FEW_ROWS = 4 };

/* A prefetch never faults, so it may pass the end of the weight. */
INLINE void prefetch(const uint8_t *from, int64_t ahead, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += LINE)
        __builtin_prefetch((const void *)((uintptr_t)from + (uintptr_t)(ahead + at)));
}

/* The weights of one span: `decoded` as [count][8][kind], or if `bits` is not 0, still packed. */
typedef struct {
    qb_kind kind;
    int bits;
    int64_t count;
    const uint8_t *chunks;
    words (*decoded)[VECTORS];
    const table *levels;
    const grid *group;
} operands;

#define EACH_ROW UNROLL for (int row = 0; row < rows; row++)
#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++)

/* Adds chunk i to the dots of a tile of rows. Integers wrap on the way, and end exact. */
INLINE void add_chunk(operands w, int64_t i, int rows, uint8_t *spans, words dots[][VECTORS]) {
    const qb_kind kind = w.kind;
    const int64_t stride = qb_span_bytes(kind, w.count);
    words partial[TILE][VECTORS], fresh[4][VECTORS];
    EACH_ROW EACH_VECTOR partial[row][v] = (words){0};
    UNROLL for (int j = 0; j < 8; j++) {
        if (w.bits) decode(kind, w.bits, w.chunks + i * w.bits * LINE, j, w.levels, fresh);
        UNROLL for (int part = 0; part < (int)kind; part++) {
            words operand[VECTORS];
            EACH_VECTOR operand[v] =
                w.bits ? fresh[part][v] : pinned(w.decoded[(8 * i + j) * kind + part][v]);
            EACH_ROW {
                const words x =
                    spread(qb_step_at(spans + row * stride, kind, i)->values[8 * part + j]);
                words *sums = kind == NARROW || (WIDE_OFFSET && kind == WIDE && part) ? partial[row]
                                                                                      : dots[row];
                EACH_VECTOR sums[v] = pinned(add(kind, sums[v], operand[v], x));
            }
        }
    }
    EACH_ROW {
        const words multiplier = spread(qb_step_at(spans + row * stride, kind, i)->multiplier);
        EACH_VECTOR dots[row][v] +=
            kind == NARROW ? narrow_end(partial[row][v], multiplier) : partial[row][v] << 8;
    }
}

INLINE void begin_span(operands w, int rows, const uint8_t *spans, words dots[][VECTORS]) {
    EACH_ROW {
        const qb_header *header = (const qb_header *)(spans + row * qb_span_bytes(w.kind, w.count));
        const uint32_t minus_sum = header->minus_sum;
        EACH_VECTOR dots[row][v] = w.kind == TABLE ? (words){0} : w.group->zeros[v] * minus_sum;
    }
}

INLINE void end_span(operands w, int rows, const uint8_t *spans, words dots[][VECTORS],
                     floats totals[][VECTORS]) {
    EACH_ROW {
        const qb_header *header = (const qb_header *)(spans + row * qb_span_bytes(w.kind, w.count));
        const float scale = header->scale;
        EACH_VECTOR {
            floats dot = (floats)dots[row][v];
            if (w.kind != TABLE) dot = __builtin_convertvector((ints)dot, floats) * scale;
            totals[row][v] = multiply_add(dot, w.group->scales[v], totals[row][v]);
        }
    }
}

/* Adds one span to the totals of a tile of rows. */
INLINE void add_span(operands w, int rows, uint8_t *spans, floats totals[][VECTORS]) {
    words dots[TILE][VECTORS];
    begin_span(w, rows, spans, dots);
#pragma GCC unroll 1
    for (int64_t i = 0; i < w.count; i++) {
        /* With too few registers for both, the dots wait in memory and the partial sums do not. */
        if (w.kind == NARROW && w.count > 1 && (2 * rows + 1) * VECTORS + 2 > REGISTERS)
            __asm__("" : "+m"(dots));
        add_chunk(w, i, rows, spans, dots);
    }
    end_span(w, rows, spans, dots, totals);
}

INLINE void add_tiles(qb_kind kind, int64_t count, int64_t rows, words decoded[][VECTORS],
                      const grid *group, uint8_t *spans, floats totals[][VECTORS]) {
    const operands w = {.kind = kind, .count = count, .decoded = decoded, .group = group};
    const int64_t stride = qb_span_bytes(kind, count);
    for (; rows >= TILE; rows -= TILE, spans += TILE * stride, totals += TILE) {
        __asm__ volatile("" ::: "memory"); /* or the operands are hoisted out, and then spilled */
        add_span(w, TILE, spans, totals);
    }
    if (TILE > 4 && rows >= 4) {
        add_span(w, 4, spans, totals);
        rows -= 4, spans += 4 * stride, totals += 4;
    }
    for (; rows >= 2; rows -= 2, spans += 2 * stride, totals += 2) add_span(w, 2, spans, totals);
    if (rows) add_span(w, 1, spans, totals);
}

/* Decoded weights no longer have a width, so every scheme shares this. */
static __attribute__((noinline)) TARGET void add_decoded(qb_kind kind, int64_t count, int64_t rows,
                                                         words decoded[][VECTORS],
                                                         const grid *group, uint8_t *spans,
                                                         floats totals[][VECTORS]) {
#define CASE(KIND, COUNT)                                                                          \
    if (kind == KIND && count == COUNT)                                                            \
        return add_tiles(KIND, COUNT, rows, decoded, group, spans, totals)
    CASE(NARROW, 4);
    CASE(NARROW, 3);
    CASE(NARROW, 2);
    CASE(NARROW, 1);
    CASE(WIDE, 4);
    CASE(WIDE, count);
    CASE(TABLE, count);
#undef CASE
}

INLINE void add_span_to_many(operands w, int64_t rows, uint8_t *spans, floats totals[][VECTORS]) {
    words decoded[SPAN * CHUNK][VECTORS];
    for (int64_t i = 0; i < w.count; i++) {
        const uint8_t *chunk = w.chunks + i * w.bits * LINE;
        prefetch(chunk, FAR, w.bits * LINE);
        UNROLL for (int j = 0; j < 8; j++)
            decode(w.kind, w.bits, chunk, j, w.levels, &decoded[(8 * i + j) * w.kind]);
    }
    add_decoded(w.kind, w.count, rows, decoded, w.group, spans, totals);
}

INLINE void store_row(const qb_block *block, int64_t row, int64_t panel,
                      const floats totals[VECTORS]) {
    const int64_t outputs = block->weight->shape.outputs, size = qb_size(block->dtype);
    const int64_t left = outputs - panel * PANEL;
    uint8_t tail[PANEL * 4], *y = block->y + (row * block->stride + panel * PANEL) * size;
    UNROLL for (int v = 0; v < VECTORS; v++)
        store_floats(left < PANEL ? tail : y, v * LANES, block->dtype,
                     totals[v] * block->restore[row]);
    if (left < PANEL) memcpy(y, tail, (size_t)(left * size));
}

INLINE void multiply_many(qb_kind kind, int bits, const qb_block *block, int64_t first,
                          int64_t last, const table *levels) {
    const qb_weight *weight = block->weight;
    floats totals[MAX_ROWS][VECTORS];
    for (int64_t index = first; index < last; index++) {
        const uint8_t *panel = weight->data + index * weight->panel_bytes;
        uint8_t *spans = block->spans;
        memset(totals, 0, (size_t)block->rows * sizeof totals[0]);
        prefetch(panel, FAR, weight->codes_at);
        EACH_SPAN(span, &weight->shape) {
            const grid group = load_grid(kind, bits, weight, panel, span.group);
            const uint8_t *chunks = panel + weight->codes_at + span.first * bits * LINE;
            const operands w = {kind, bits, span.count, chunks, NULL, levels, &group};
            add_span_to_many(w, block->rows, spans, totals);
            spans += block->rows * qb_span_bytes(kind, span.count);
        }
        for (int64_t row = 0; row < block->rows; row++) store_row(block, row, index, totals[row]);
    }
}

/* A single row reads STREAMS panels in step, which lie `apart`. More rows are bound by the
 * multipliers, and need the registers. */
INLINE void multiply_few(qb_kind kind, int bits, int rows, const qb_block *block, int64_t first,
                         int64_t last, const table *levels) {
    const qb_weight *weight = block->weight;
    const int64_t apart = qb_ceil(last - first, rows == 1 ? STREAMS : 1);
    const int64_t leap = apart * weight->panel_bytes, ahead = rows == 1 ? NEAR : FAR;
    for (int64_t lowest = first; lowest < first + apart; lowest++) {
        const int64_t streams = rows == 1 ? qb_ceil(last - lowest, apart) : 1;
        const uint8_t *panel = weight->data + lowest * weight->panel_bytes;
        floats totals[STREAMS][FEW_ROWS][VECTORS];
        words dots[STREAMS][FEW_ROWS][VECTORS];
        grid groups[STREAMS];
        for (int s = 0; s < STREAMS; s++) EACH_ROW EACH_VECTOR totals[s][row][v] = (floats){0};
        uint8_t *spans = block->spans;
        for (int64_t s = 0; s < streams; s++)
            prefetch(panel + s * leap, 0, weight->codes_at + ahead);
        EACH_SPAN(span, &weight->shape) {
            operands w = {kind, bits, span.count, .levels = levels};
            for (int64_t s = 0; s < streams; s++) {
                groups[s] = load_grid(kind, bits, weight, panel + s * leap, span.group);
                w.group = &groups[s];
                begin_span(w, rows, spans, dots[s]);
            }
            for (int64_t i = 0; i < span.count; i++)
#pragma GCC unroll 1
                for (int64_t s = 0; s < streams; s++) {
                    words sums[FEW_ROWS][VECTORS];
                    w.chunks = panel + s * leap + weight->codes_at + span.first * bits * LINE;
                    prefetch(w.chunks + i * bits * LINE, ahead, bits * LINE);
                    /* One row's inputs stay in registers for every stream; more would spill. */
                    if (rows > 1) __asm__ volatile("" ::: "memory");
                    EACH_ROW EACH_VECTOR sums[row][v] = dots[s][row][v];
                    add_chunk(w, i, rows, spans, sums);
                    EACH_ROW EACH_VECTOR dots[s][row][v] = sums[row][v];
                }
            for (int64_t s = 0; s < streams; s++) {
                w.group = &groups[s];
                end_span(w, rows, spans, dots[s], totals[s]);
            }
            spans += rows * qb_span_bytes(kind, span.count);
        }
        for (int64_t s = 0; s < streams; s++)
            EACH_ROW store_row(block, row, lowest + s * apart, totals[s][row]);
    }
}

/* A function for each case keeps the compiler's register allocation apart. */
#define KERNEL(name, kind, bits, few)                                                              \
    static TARGET void name(qb_block *block, int64_t first, int64_t last) {                        \
        table levels = {0};                                                                        \
        if (kind == TABLE) levels = load_table(block->weight->shape.levels);                       \
        if (few)                                                                                   \
            multiply_few(kind, bits, few, block, first, last, &levels);                            \
        else                                                                                       \
            multiply_many(kind, bits, block, first, last, &levels);                                \
    }
#define KERNELS(name, kind, bits)                                                                  \
    KERNEL(name##_many, kind, bits, 0)                                                             \
    KERNEL(name##_one, kind, bits, 1)                                                              \
    KERNEL(name##_two, kind, bits, 2)                                                              \
    KERNEL(name##_three, kind, bits, 3)                                                            \
    KERNEL(name##_four, kind, bits, (TILE < 4 ? 0 : 4))                                            \
    static qb_work *const name##_kernels[] = {name##_many, name##_one, name##_two, name##_three,   \
                                              name##_four};

KERNELS(int2, NARROW, 2)
KERNELS(int3, NARROW, 3)
KERNELS(int4, NARROW, 4)
KERNELS(int8, WIDE, 8)
KERNELS(table, TABLE, 4)

void MULTIPLY(qb_block *block, int64_t first, int64_t last) {
    static qb_work *const *const by_bits[] = {
        [2] = int2_kernels, [3] = int3_kernels, [4] = int4_kernels, [8] = int8_kernels};
    const qb_weight *weight = block->weight;
    qb_work *const *kernels = weight->kind == TABLE ? table_kernels : by_bits[weight->shape.bits];
    kernels[block->rows <= FEW_ROWS ? block->rows : 0](block, first, last);
}
