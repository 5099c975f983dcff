/* The vector kernels, written once for every instruction set. Defines the function MULTIPLY.
 *
 * A few rows decode each quad in registers and use it at once, at the speed of memory. More rows
 * decode a chunk into the L1 cache and run tiles of rows over it, at the speed of the multipliers.
 */
#include "vector_scales.h"

/* What a kernel knows of its weight when it is compiled. */
typedef struct {
    qb_kind kind;
    int bits;       /* 0 once the codes are decoded */
    bool looks_up;  /* the codes stand for `level_codes` */
    bool spills;    /* they are so large that partial sums hold only two quads, or four of 5 bits */
    int group_size; /* 0 for any scales; else 32 or a halved 16, with the fields below */
    bool has_offsets;
    int multiplier_type, multiplier_bits;
} form;

#define QUADS(f) (8 >> ((f).group_size == 16))
#define EACH_ROW UNROLL for (int row = 0; row < rows; row++)

/* A copy in which the compiler sees what `f` says, and so drops the branches on it. */
INLINE qb_weight known(form f, const qb_weight *weight) {
    qb_weight copy = *weight;
    if (f.group_size) {
        copy.shape.group_size = f.group_size;
        copy.shape.has_zeros = false, copy.shape.has_offsets = f.has_offsets;
        copy.shape.multiplier_type = f.multiplier_type;
        copy.shape.multiplier_bits = f.multiplier_bits;
    }
    return copy;
}

INLINE void load_grid(form f, const qb_weight *weight, const uint8_t *panel, int64_t group,
                      grid *out) {
    const qb_shape *shape = &weight->shape;
    const uint8_t *zeros = panel + weight->zeros_at + group * PANEL;
    EACH_VECTOR {
        out->scales[v] = load_factors(shape, panel, shape->scale_dtype,
                                      panel + weight->multipliers_at, group, v);
        if (f.has_offsets || f.kind == TABLE) continue;
        out->zeros[v] = shape->has_zeros ? load_bytes(zeros + v * LANES) : spread(weight->middle);
        if (f.kind == WIDE) out->zeros[v] -= WIDE_OFFSET;
    }
    if (f.has_offsets) load_offsets(weight, panel, group, out);
}

INLINE floats add_offset(const uint8_t *span, floats offsets, floats totals) {
    return multiply_add((floats)spread(qb_to_bits(((const qb_header *)span)->sum)), offsets, totals);
}

/* For a kernel that did not know of offsets when it was compiled. */
INLINE void add_any_offsets(form f, const qb_weight *weight, const uint8_t *panel,
                            const qb_span *span, int64_t rows, const uint8_t *spans,
                            floats totals[][VECTORS]) {
    if (f.has_offsets || f.kind == TABLE || __builtin_expect(!weight->shape.has_offsets, 1)) return;
    grid group;
    load_offsets(weight, panel, span->group, &group);
    for (int64_t row = 0; row < rows; row++, spans += qb_span_bytes(f.kind, span->count))
        EACH_VECTOR totals[row][v] = add_offset(spans, group.offsets[v], totals[row][v]);
}

/* Quad j of vector v. At 3, 5 and 6 bits a code may straddle two bytes. */
INLINE words load_quad(const uint8_t *chunk, int bits, int j, int v) {
    const int shift = j * bits % 8, low = bits < 8 - shift ? bits : 8 - shift;
    const uint8_t *from = chunk + j * bits / 8 * LINE + v * sizeof(words);
    words quad = load_words(from) >> shift & ((1u << low) - 1) * 0x01010101u;
    if (low < bits)
        quad |= load_words(from + LINE) << low & ((1u << bits) - (1u << low)) * 0x01010101u;
    return quad;
}

/* A code book, in the form that the kernel looks it up in. */
typedef struct {
    table fractions;
    uint8_t codes[16];
} book;

/* Quad j as the `kind` vectors that multiply a word of inputs each. */
INLINE void decode(form f, const uint8_t *chunk, int j, const book *levels, words out[][VECTORS]) {
    EACH_VECTOR {
        words quad = load_quad(chunk, f.bits, j, v);
        if (f.looks_up) quad = look_up_bytes(levels->codes, quad);
        words parts[4] = {quad};
        if (f.kind == WIDE) wide_operands(quad, parts);
        if (f.kind == TABLE && f.bits == 4) look_up(&levels->fractions, quad, parts);
        if (f.kind == TABLE && f.bits == 8) fp8_operands(quad, parts);
        UNROLL for (int part = 0; part < (int)f.kind; part++) out[part][v] = parts[part];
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

/* The weights of one span: `decoded` as [count][8][kind], or if `f.bits` is not 0, still packed. */
typedef struct {
    form f;
    int64_t count;
    const uint8_t *chunks;
    words (*decoded)[VECTORS];
    const book *levels;
    const grid *group;
} operands;

/* Where a span's codes start in a panel. */
INLINE int64_t codes_of(form f, const qb_weight *weight, const qb_span *span) {
    const int64_t lines = f.group_size == 16 ? span->group * (f.bits / 2) : span->first * f.bits;
    return weight->codes_at + lines * LINE;
}

/* Adds chunk i to the dots of a tile of rows. Integers wrap on the way, and end exact. */
INLINE void add_chunk(operands w, int64_t i, int rows, uint8_t *spans, words dots[][VECTORS]) {
    const qb_kind kind = w.f.kind;
    const int64_t stride = qb_span_bytes(kind, w.count);
    words partial[TILE][VECTORS], fresh[4][VECTORS];
    EACH_ROW EACH_VECTOR partial[row][v] = (words){0};
    UNROLL for (int j = 0; j < 8; j++) {
        if (j >= QUADS(w.f)) continue;
        if (w.f.bits) decode(w.f, w.chunks + i * w.f.bits * LINE, j, w.levels, fresh);
        UNROLL for (int part = 0; part < (int)kind; part++) {
            words operand[VECTORS];
            EACH_VECTOR operand[v] =
                w.f.bits ? fresh[part][v] : pinned(w.decoded[(8 * i + j) * kind + part][v]);
            EACH_ROW {
                const qb_step *step = qb_step_at(spans + row * stride, kind, i);
                const words x = spread(step->values[8 * part + j]);
                words *sums = kind == NARROW || (WIDE_OFFSET && kind == WIDE && part) ? partial[row]
                                                                                      : dots[row];
                EACH_VECTOR sums[v] = pinned(add(kind, sums[v], operand[v], x));
                if (w.f.spills && (w.f.bits == 5 ? j == 3 : j % 2) && j + 1 < QUADS(w.f)) {
                    EACH_VECTOR dots[row][v] += narrow_end(sums[v], spread(step->multiplier));
                    EACH_VECTOR sums[v] = (words){0};
                }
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
    const bool has_no_zero = w.f.kind == TABLE || w.f.has_offsets;
    EACH_ROW {
        const uint8_t *span = spans + row * qb_span_bytes(w.f.kind, w.count);
        const uint32_t minus_sum = ((const qb_header *)span)->minus_sum;
        EACH_VECTOR dots[row][v] = has_no_zero ? (words){0} : w.group->zeros[v] * minus_sum;
    }
}

INLINE void end_span(operands w, int rows, const uint8_t *spans, words dots[][VECTORS],
                     floats totals[][VECTORS]) {
    EACH_ROW {
        const uint8_t *span = spans + row * qb_span_bytes(w.f.kind, w.count);
        const float scale = ((const qb_header *)span)->scale;
        EACH_VECTOR {
            floats dot = (floats)dots[row][v];
            if (w.f.kind != TABLE) dot = __builtin_convertvector((ints)dot, floats) * scale;
            const floats total = multiply_add(dot, w.group->scales[v], totals[row][v]);
            totals[row][v] = w.f.has_offsets ? add_offset(span, w.group->offsets[v], total) : total;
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
        if (w.f.kind == NARROW && w.count > 1 && (2 * rows + 1) * VECTORS + 2 > REGISTERS)
            __asm__("" : "+m"(dots));
        add_chunk(w, i, rows, spans, dots);
    }
    end_span(w, rows, spans, dots, totals);
}

INLINE void add_tiles(form f, int64_t count, int64_t rows, words decoded[][VECTORS],
                      const grid *group, uint8_t *spans, floats totals[][VECTORS]) {
    f.bits = 0;
    const operands w = {.f = f, .count = count, .decoded = decoded, .group = group};
    const int64_t stride = qb_span_bytes(f.kind, count);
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

/* Decoded weights no longer have a width, so the kernels for any scales share this. */
static __attribute__((noinline)) TARGET void add_decoded(qb_kind kind, bool spills, int64_t count,
                                                         int64_t rows, words decoded[][VECTORS],
                                                         const grid *group, uint8_t *spans,
                                                         floats totals[][VECTORS]) {
#define CASE(KIND, SPILLS, COUNT)                                                                  \
    if (kind == KIND && spills == SPILLS && count == COUNT)                                        \
        return add_tiles((form){KIND, .spills = SPILLS}, COUNT, rows, decoded, group, spans, totals)
    CASE(NARROW, false, 4);
    CASE(NARROW, false, 3);
    CASE(NARROW, false, 2);
    CASE(NARROW, false, 1);
    if (NARROW_BITS < 6) CASE(NARROW, true, count);
    CASE(WIDE, false, 4);
    CASE(WIDE, false, count);
    CASE(TABLE, false, count);
#undef CASE
}

INLINE void add_span_to_many(operands w, int64_t rows, uint8_t *spans, floats totals[][VECTORS]) {
    words decoded[SPAN * CHUNK][VECTORS];
    for (int64_t i = 0; i < w.count; i++) {
        const uint8_t *chunk = w.chunks + i * w.f.bits * LINE;
        prefetch(chunk, FAR, w.f.bits * QUADS(w.f) / 8 * LINE);
        UNROLL for (int j = 0; j < 8; j++)
            if (j < QUADS(w.f)) decode(w.f, chunk, j, w.levels, &decoded[(8 * i + j) * w.f.kind]);
    }
    if (w.f.group_size) {
        __asm__ volatile("" : : "r"(decoded), "r"(w.group) : "memory");
        add_tiles(w.f, 1, rows, decoded, w.group, spans, totals);
    } else {
        add_decoded(w.f.kind, w.f.spills, w.count, rows, decoded, w.group, spans, totals);
    }
}

INLINE void store_row(const qb_block *block, int64_t row, int64_t panel,
                      const floats totals[VECTORS]) {
    const int64_t outputs = block->weight->shape.outputs, size = qb_size(block->dtype);
    const int64_t left = outputs - panel * PANEL;
    uint8_t tail[PANEL * 4], *y = block->y + (row * block->stride + panel * PANEL) * size;
    UNROLL for (int v = 0; v < VECTORS; v++)
        store_floats(left < PANEL ? tail : y, v * LANES, block->dtype,
                     totals[v] * block->weight->step * block->restore[row]);
    if (left < PANEL) memcpy(y, tail, (size_t)(left * size));
}

INLINE void multiply_many(form f, const qb_block *block, int64_t first, int64_t last,
                          const book *levels) {
    const qb_weight copy = known(f, block->weight), *weight = &copy;
    floats totals[MAX_ROWS][VECTORS];
    for (int64_t index = first; index < last; index++) {
        const uint8_t *panel = weight->data + index * weight->panel_bytes;
        uint8_t *spans = block->spans;
        memset(totals, 0, (size_t)block->rows * sizeof totals[0]);
        prefetch(panel, FAR, weight->codes_at);
        EACH_SPAN(span, &weight->shape) {
            const int64_t count = f.group_size ? 1 : span.count;
            grid group;
            load_grid(f, weight, panel, span.group, &group);
            const operands w = {f, count, panel + codes_of(f, weight, &span), NULL, levels, &group};
            add_span_to_many(w, block->rows, spans, totals);
            add_any_offsets(f, weight, panel, &span, block->rows, spans, totals);
            spans += block->rows * qb_span_bytes(f.kind, count);
        }
        for (int64_t row = 0; row < block->rows; row++) store_row(block, row, index, totals[row]);
    }
}

/* One row against fractions. Each sum is one long chain, so the streams go a quad at a time. */
INLINE void add_streams(operands w, int64_t leap, int64_t streams, uint8_t *spans,
                        words dots[][FEW_ROWS][VECTORS]) {
    words sums[STREAMS][VECTORS] = {0}, fresh[4][VECTORS];
    for (int64_t i = 0; i < w.count; i++) {
        const uint8_t *chunks[STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            chunks[s] = w.chunks + (s < streams ? s : 0) * leap + i * w.f.bits * LINE;
            prefetch(chunks[s], NEAR, w.f.bits * LINE);
        }
        const uint32_t *x = qb_step_at(spans, TABLE, i)->values;
#pragma GCC unroll 1
        for (int pair = 0; pair < 4; pair++)
            UNROLL for (int j = 0; j < 2; j++) UNROLL for (int s = 0; s < STREAMS; s++) {
                decode(w.f, chunks[s] + pair * (w.f.bits / 4) * LINE, j, w.levels, fresh);
                UNROLL for (int part = 0; part < TABLE; part++) EACH_VECTOR sums[s][v] = pinned(
                    add(TABLE, sums[s][v], fresh[part][v], spread(x[8 * part + 2 * pair + j])));
            }
    }
    UNROLL for (int s = 0; s < STREAMS; s++) EACH_VECTOR dots[s][0][v] = sums[s][v];
}

/* A single row reads STREAMS panels in step, which lie `apart`. More rows are bound by the
 * multipliers, and need the registers. */
INLINE void multiply_few(form f, int rows, const qb_block *block, int64_t first, int64_t last,
                         const book *levels) {
    const qb_weight copy = known(f, block->weight), *weight = &copy;
    const int64_t apart = qb_ceil(last - first, rows == 1 ? STREAMS : 1);
    const int64_t leap = apart * weight->panel_bytes, ahead = rows == 1 ? NEAR : FAR;
    const int64_t chunk_bytes = f.bits * QUADS(f) / 8 * LINE;
    for (int64_t lowest = first; lowest < first + apart; lowest++) {
        const int64_t streams = rows == 1 ? qb_ceil(last - lowest, apart) : 1;
        const uint8_t *panel = weight->data + lowest * weight->panel_bytes;
        floats totals[STREAMS][FEW_ROWS][VECTORS];
        words dots[STREAMS][FEW_ROWS][VECTORS];
        grid groups[STREAMS];
        four_grids fours[STREAMS];
        for (int s = 0; s < STREAMS; s++) EACH_ROW EACH_VECTOR totals[s][row][v] = (floats){0};
        uint8_t *spans = block->spans;
        for (int64_t s = 0; s < streams; s++)
            prefetch(panel + s * leap, 0, weight->codes_at + ahead);
        EACH_SPAN(span, &weight->shape) {
            const int64_t codes_at = codes_of(f, weight, &span);
            operands w = {f, f.group_size ? 1 : span.count, panel + codes_at, .levels = levels};
            if (f.kind != TABLE && w.count == 1) { /* a short span stays in registers */
                w.count = 1;
#pragma GCC unroll 1
                for (int64_t s = 0; s < streams; s++) {
                    grid group;
                    w.chunks = panel + s * leap + codes_at, w.group = &group;
                    prefetch(w.chunks, ahead, chunk_bytes);
                    if (f.multiplier_bits == 6)
                        load_from_four(weight, panel + s * leap, span.group, &fours[s], &group);
                    else
                        load_grid(f, weight, panel + s * leap, span.group, &group);
                    add_span(w, rows, spans, totals[s]);
                    add_any_offsets(f, weight, panel + s * leap, &span, rows, spans, totals[s]);
                }
                spans += rows * qb_span_bytes(f.kind, 1);
                continue;
            }
            for (int64_t s = 0; s < streams; s++) {
                load_grid(f, weight, panel + s * leap, span.group, &groups[s]);
                w.group = &groups[s];
                begin_span(w, rows, spans, dots[s]);
            }
            if (f.kind == TABLE && rows == 1) add_streams(w, leap, streams, spans, dots);
            for (int64_t i = 0; (f.kind != TABLE || rows > 1) && i < w.count; i++)
#pragma GCC unroll 1
                for (int64_t s = 0; s < streams; s++) {
                    words sums[FEW_ROWS][VECTORS];
                    w.chunks = panel + s * leap + codes_at;
                    prefetch(w.chunks + i * chunk_bytes, ahead, chunk_bytes);
                    /* One row's inputs stay in registers for every stream; more would spill. */
                    if (rows > 1) __asm__ volatile("" ::: "memory");
                    EACH_ROW EACH_VECTOR sums[row][v] = dots[s][row][v];
                    add_chunk(w, i, rows, spans, sums);
                    EACH_ROW EACH_VECTOR dots[s][row][v] = sums[row][v];
                }
            for (int64_t s = 0; s < streams; s++) {
                w.group = &groups[s];
                end_span(w, rows, spans, dots[s], totals[s]);
                add_any_offsets(f, weight, panel + s * leap, &span, rows, spans, totals[s]);
            }
            spans += rows * qb_span_bytes(f.kind, w.count);
        }
        for (int64_t s = 0; s < streams; s++)
            EACH_ROW store_row(block, row, lowest + s * apart, totals[s][row]);
    }
}

/* A function for each case keeps the compiler's register allocation apart. */
#define KERNEL(name, few, ...)                                                                     \
    static TARGET void name(qb_block *block, int64_t first, int64_t last) {                        \
        const form f = {__VA_ARGS__};                                                              \
        book levels;                                                                               \
        if (f.kind == TABLE) levels.fractions = load_table(block->weight->shape.levels);           \
        if (f.looks_up) memcpy(levels.codes, block->weight->level_codes, 16);                      \
        if (few)                                                                                   \
            multiply_few(f, few, block, first, last, &levels);                                     \
        else                                                                                       \
            multiply_many(f, block, first, last, &levels);                                         \
    }
/* The kernels for 0 (any number of) rows to FEW_ROWS. Rarer schemes get two, to compile sooner. */
#define TWO_KERNELS(name, ...)                                                                     \
    KERNEL(name##_many, 0, __VA_ARGS__)                                                            \
    KERNEL(name##_one, 1, __VA_ARGS__)                                                             \
    static qb_work *const name[] = {name##_many, name##_one, name##_many, name##_many, name##_many};
#define KERNELS(name, ...)                                                                         \
    KERNEL(name##_many, 0, __VA_ARGS__)                                                            \
    KERNEL(name##_one, 1, __VA_ARGS__)                                                             \
    KERNEL(name##_two, 2, __VA_ARGS__)                                                             \
    KERNEL(name##_three, 3, __VA_ARGS__)                                                           \
    KERNEL(name##_four, (TILE < 4 ? 0 : 4), __VA_ARGS__)                                           \
    static qb_work *const name[] = {name##_many, name##_one, name##_two, name##_three, name##_four};

#define LARGE .spills = NARROW_BITS < 6
#define SCALES(size, offsets, type, bits)                                                          \
    .group_size = size, .has_offsets = offsets, .multiplier_type = type, .multiplier_bits = bits

KERNELS(int2, NARROW, .bits = 2)
KERNELS(int3, NARROW, .bits = 3)
KERNELS(int4, NARROW, .bits = 4)
TWO_KERNELS(int5, NARROW, .bits = 5, LARGE)
TWO_KERNELS(int6, NARROW, .bits = 6, LARGE)
KERNELS(int8, WIDE, .bits = 8)
KERNEL(fractions_many, 0, TABLE, .bits = 4)
KERNEL(fractions_one, 1, TABLE, .bits = 4)
KERNEL(fractions_two, 2, TABLE, .bits = 4) /* more rows would not fit the registers */
static qb_work *const fractions[] = {fractions_many, fractions_one, fractions_two, fractions_many,
                                     fractions_many};
TWO_KERNELS(fp8, TABLE, .bits = 8)
TWO_KERNELS(small_levels, NARROW, .bits = 4, .looks_up = true, LARGE)
TWO_KERNELS(large_levels, WIDE, .bits = 4, .looks_up = true)
TWO_KERNELS(q2_k, NARROW, .bits = 2, SCALES(16, true, UNSIGNED, 4))
TWO_KERNELS(q4_k, NARROW, .bits = 4, SCALES(32, true, UNSIGNED, 6))
TWO_KERNELS(q5_k, NARROW, .bits = 5, LARGE, SCALES(32, true, UNSIGNED, 6))
TWO_KERNELS(q6_k, NARROW, .bits = 6, LARGE, SCALES(16, false, SIGNED, 8))
TWO_KERNELS(mxfp4, NARROW, .bits = 4, .looks_up = true, LARGE, SCALES(32, false, E8M0, 8))
TWO_KERNELS(nvfp4, NARROW, .bits = 4, .looks_up = true, SCALES(16, false, E4M3, 8)) /* 4 quads fit */

static qb_work *const *kernels_for(const qb_weight *weight) {
    static qb_work *const *const by_bits[] = {[2] = int2, int3, int4, int5, int6, [8] = int8};
    const qb_shape *s = &weight->shape;
    const bool by_32 = s->group_size == 32 && !s->has_zeros;
    if (weight->shape.is_halved) return s->bits == 2 ? q2_k : s->bits == 6 ? q6_k : nvfp4;
    if (weight->kind == TABLE) return s->bits == 4 ? fractions : fp8;
    if (s->level_bits == 8) return large_levels;
    if (s->level_bits)
        return by_32 && s->multiplier_type == E8M0 && s->multiplier_bits == 8 ? mxfp4 : small_levels;
    if (by_32 && s->has_offsets && s->multiplier_type == UNSIGNED && s->multiplier_bits == 6 &&
        (s->bits == 4 || s->bits == 5))
        return s->bits == 4 ? q4_k : q5_k;
    return by_bits[s->bits];
}

void MULTIPLY(qb_block *block, int64_t first, int64_t last) {
    kernels_for(block->weight)[block->rows <= FEW_ROWS ? block->rows : 0](block, first, last);
}
