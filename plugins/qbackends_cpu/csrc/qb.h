/* The packed layout, and what the kernels share.
 *
 * A weight is a row of panels, each of 16 outputs. A panel is one run of memory:
 *
 *     scales [blocks][16]   zeros [groups][16]   offsets [blocks][16]
 *     multipliers [bytes][16]   offset multipliers [bytes][16]   padding to 64 bytes   chunks
 *
 * It has only the parts that its scheme has. A block is the groups that share a float scale, and
 * each output's multipliers are the bytes of its canonical bit stream.
 *
 * A chunk holds 32 inputs. In a canonical row these are 4 runs of 8 codes, of `bits` bytes
 * each; the chunk has the same bytes as [bits][16 outputs][4 runs]. So a 32-bit vector lane is
 * one output, and a shift and a mask give it a quad: codes j, j + 8, j + 16 and j + 24, a byte
 * each, which is what the dot-product instructions take.
 *
 * A span is up to 4 chunks of one group. A chunk that several groups share is visited once for
 * each, with the other inputs zeroed, so any group size runs on one kernel. But the chunks of Q2_K,
 * Q6_K and NVFP4, whose groups have 16 inputs, are halved: run r holds codes 4r to 4r + 3 of the
 * first group and then of the second, so that each group is 4 whole quads.
 *
 * Each output is the sum, in order, of dot(span) * input scale * weight scale, and then of the
 * span's inputs * offset. The dot is exact for integer codes.
 * No choice of tile, thread or batch changes a bit of it.
 */
#ifndef QB_H
#define QB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && (__has_include(<avxvnniintrin.h>) || defined(QB_EMULATED))
#define QB_HAS_AVXVNNI
#endif
#if defined(__aarch64__) && !defined(__AARCH64EB__)
#define QB_HAS_NEON
#endif

/* QB_EMULATED is for tests, which supply the instructions that their CPU lacks as functions. */
#ifdef QB_EMULATED
#define X86_TARGET(features)
#else
#define X86_TARGET(features) __attribute__((target(features)))
#endif

#pragma GCC visibility push(hidden)

enum { PANEL = 16, CHUNK = 32, SPAN = 4, LINE = 64, MAX_ROWS = 128 };

/* A single row reads this many panels at once: one stream leaves part of the memory bus idle. */
enum { STREAMS = 4 };

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } qb_dtype;

/* How inputs meet codes. The value is the bytes of one prepared input. */
typedef enum {
    NARROW = 1, /* up to 6 bits, against inputs rounded to int8 */
    WIDE = 2,   /* 8 bits, against inputs rounded to int16 */
    TABLE = 4,  /* a code book of fractions, against float32 inputs */
} qb_kind;

typedef enum { ONE_LEVEL, UNSIGNED, SIGNED, E8M0, E4M3 } qb_multiplier_type;

/* Python packs these fields in this order. With 8 bits, `has_levels` means E4M3. Exported programs
 * hold this struct, and the oldest ones end after `levels`: so new fields go last, and may be 0. */
typedef struct {
    int64_t inputs, outputs, group_size, bits, scale_dtype, has_zeros, has_levels;
    float levels[16];
    int64_t has_offsets, offset_dtype, multiplier_type, multiplier_bits;
    int64_t block_shift; /* a group's block is group >> block_shift */
    int64_t is_halved;
    /* Unless it is 0, the 16 levels are multiples of `level_step` that fit this many signed bits. */
    int64_t level_bits;
    double level_step;
} qb_shape;

typedef struct {
    qb_shape shape;
    qb_kind kind;
    float top; /* what the largest input of a span is rounded to, so that its dot fits int32 */
    float step; /* a power of two, which the products of codes lack */
    int middle;              /* the zero point of a symmetric scheme */
    uint8_t level_codes[16]; /* with `level_bits`: each level in steps, plus `middle` */
    int64_t groups, panels, panel_bytes;
    int64_t zeros_at, offsets_at, multipliers_at, offset_multipliers_at, codes_at;
    const uint8_t *data;
} qb_weight;

/* Inputs [start, end) are the group; chunks [first, first + count) are the span. */
typedef struct {
    int64_t group, start, end, first, count;
} qb_span;

/* One span of one row of inputs, followed by a qb_step for each of its chunks. */
typedef struct {
    float scale;
    uint32_t minus_sum; /* of the rounded inputs, for taking the zero point off */
    float sum;          /* of the inputs as they were rounded, for the offset */
} qb_header;

/* NARROW inputs are values * multiplier * scale: so each chunk has a grid of its own, and yet the
 * chunks of a span add up in integers. The order of `values` is the instruction set's own. */
typedef struct {
    uint32_t multiplier; /* in both 16-bit halves */
    uint32_t values[];
} qb_step;

/* A weight, and where its product goes: rows that are `stride` elements apart. */
typedef struct {
    qb_weight weight;
    uint8_t *y;
    int64_t stride;
} qb_product;

/* Up to MAX_ROWS rows of one product. */
typedef struct {
    const qb_weight *weight;
    qb_dtype dtype;
    int64_t rows, stride;
    const uint8_t *x;
    uint8_t *y;
    uint8_t *spans;          /* the prepared inputs: [spans][rows] */
    float restore[MAX_ROWS]; /* each row's factor from qb_gain */
} qb_block;

/* Does items [first, last) of a block: rows for `prepare`, panels for `multiply`. */
typedef void qb_work(qb_block *block, int64_t first, int64_t last);

typedef struct qb_float_kernels qb_float_kernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    qb_work *prepare, *multiply;
    const qb_float_kernels *floats;
} qb_isa;

/* isa.c: every instruction set in this build, fastest first, then NULL. */
extern const qb_isa *const qb_isas[];

/* layout.c */
bool qb_describe(qb_weight *weight, const qb_shape *shape, const uint8_t *data);
void qb_pack_codes(const qb_weight *weight, uint8_t *data, const uint8_t *packed, int threads);
void qb_read_codes(const qb_weight *weight, const uint8_t *panel, int64_t chunk, int lane,
                   uint8_t codes[CHUNK]);
float qb_read_scale(const qb_weight *weight, const uint8_t *panel, int64_t group, int lane);
float qb_read_offset(const qb_weight *weight, const uint8_t *panel, int64_t group, int lane);
float qb_level(const qb_shape *shape, uint8_t code);
void qb_read_row(const qb_weight *weight, int64_t row, float *out);

/* threads.c */
typedef struct qb_team qb_team;
typedef void qb_lead(qb_team *team, void *argument);
typedef void qb_task(void *context, int64_t first, int64_t last);

const char *qb_find_threads(void);
/* Calls `lead` on this thread, with helpers if `work`, in weight bytes times rows, repays them.
 * A call that does not insist runs alone while another is at work. */
void qb_with_team(qb_lead *lead, void *argument, int threads, double work, bool insists);
int qb_team_size(const qb_team *team);
/* Does items [0, items), in runs that are multiples of `least`. */
void qb_share(qb_team *team, qb_task *task, void *context, int64_t items, int64_t least);

/* matmul.c: `count` products of one input, or one product with a team of its own. False if there is
 * no memory for the scratch. */
bool qb_multiply(const qb_isa *isa, qb_team *team, const qb_product *products, int64_t count,
                 qb_dtype dtype, int64_t rows, const uint8_t *x);
bool qb_matmul(const qb_isa *isa, const qb_weight *weight, qb_dtype dtype, int64_t rows,
               const uint8_t *x, uint8_t *y, int threads);

/* portable.c, avx2.c, avxvnni.c, avx512.c, neon.c */
qb_work qb_prepare_portable, qb_multiply_portable, qb_prepare_avx2, qb_multiply_avx2,
    qb_multiply_avxvnni, qb_multiply_avx512, qb_prepare_neon, qb_multiply_neon;
extern const qb_float_kernels qb_floats_portable, qb_floats_avx2, qb_floats_avx512, qb_floats_neon;

static inline int64_t qb_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t qb_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t qb_ceil(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t qb_size(int64_t dtype) { return dtype == FLOAT32 ? 4 : 2; }
static inline int64_t qb_step_bytes(qb_kind kind) { return 4 + CHUNK * (int64_t)kind; }

static inline int64_t qb_span_bytes(qb_kind kind, int64_t count) {
    return (int64_t)sizeof(qb_header) + count * qb_step_bytes(kind);
}

static inline qb_step *qb_step_at(uint8_t *span, qb_kind kind, int64_t index) {
    return (qb_step *)(span + qb_span_bytes(kind, index));
}

static inline void qb_set_sums(qb_header *header, uint32_t sum) {
    header->minus_sum = -sum;
    header->sum = (float)(int32_t)sum * header->scale;
}

/* Moves to the next span of a row; false after the last. */
static inline bool qb_next_span(const qb_shape *shape, qb_span *span) {
    span->first += span->count;
    if (span->first * CHUNK >= span->end) {
        if (span->end == shape->inputs) return false;
        span->group++;
        span->start = span->end;
        span->end = qb_min(span->start + shape->group_size, shape->inputs);
        span->first = (uint64_t)span->start / CHUNK;
    }
    span->count = qb_min(SPAN, (uint64_t)(span->end + CHUNK - 1) / CHUNK - span->first);
    return true;
}

#define EACH_SPAN(span, shape) for (qb_span span = {.group = -1}; qb_next_span(shape, &span);)

static inline int qb_zero(const qb_weight *weight, const uint8_t *panel, int64_t group, int lane) {
    if (!weight->shape.has_zeros) return weight->middle;
    return panel[weight->zeros_at + group * PANEL + lane];
}

#pragma GCC visibility pop
#endif
