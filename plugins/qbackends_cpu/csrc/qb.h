/* The packed layout, and what the kernels share.
 *
 * A weight is a row of panels, each of 16 outputs. A panel is one run of memory:
 *
 *     scales [groups][16]   zeros [groups][16]   padding to 64 bytes   chunks
 *
 * A chunk holds 32 inputs. In a canonical row these are 4 runs of 8 codes, of `bits` bytes
 * each; the chunk has the same bytes as [bits][16 outputs][4 runs]. So a 32-bit vector lane is
 * one output, and a shift and a mask give it a quad: codes j, j + 8, j + 16 and j + 24, a byte
 * each, which is what the dot-product instructions take.
 *
 * A step is the part of a chunk that lies in one group. A chunk that several groups share is
 * visited once for each, with the other inputs zeroed, so any group size runs on one kernel.
 *
 * Each output is the sum, in order, of dot(step) * (input scale * weight scale). The dot is
 * exact for integer codes. No choice of tile, thread or batch changes a bit of it.
 */
#ifndef QB_H
#define QB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(hidden)

enum { PANEL = 16, CHUNK = 32, LINE = 64, MAX_ROWS = 128 };

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } qb_dtype;

/* How inputs meet codes. The value is the bytes of one prepared input. */
typedef enum {
    NARROW = 1, /* 2 to 4 bits, against inputs rounded to int8 */
    WIDE = 2,   /* 8 bits, against inputs rounded to int16 */
    TABLE = 4,  /* a code book, against float32 inputs */
} qb_kind;

/* Python packs these fields in this order. */
typedef struct {
    int64_t inputs, outputs, group_size, bits, scale_dtype, has_zeros, has_levels;
    float levels[16];
} qb_shape;

typedef struct {
    qb_shape shape;
    qb_kind kind;
    int64_t groups, panels, zeros_at, codes_at, panel_bytes;
    const uint8_t *data;
} qb_weight;

/* One step of one input row. The order of `values` is the instruction set's own. */
typedef struct {
    float scale;
    uint32_t sums;
    uint32_t values[];
} qb_step;

/* Up to MAX_ROWS rows of one product. */
typedef struct {
    const qb_weight *weight;
    qb_dtype dtype;
    int64_t rows;
    const uint8_t *x;
    uint8_t *y;
    uint8_t *steps;          /* qb_step [steps][rows] */
    float restore[MAX_ROWS]; /* each row's factor from qb_gain */
} qb_block;

/* Does items [first, last) of a block: rows for `prepare`, panels for `multiply`. */
typedef void qb_work(qb_block *block, int64_t first, int64_t last);

typedef struct {
    const char *name;
    bool (*supported)(void);
    qb_work *prepare, *multiply;
} qb_isa;

/* isa.c: every instruction set in this build, fastest first, then NULL. */
extern const qb_isa *const qb_isas[];

/* layout.c */
bool qb_describe(qb_weight *weight, const qb_shape *shape, const uint8_t *data);
void qb_pack_codes(const qb_weight *weight, uint8_t *data, const uint8_t *packed);
void qb_read_codes(const qb_weight *weight, const uint8_t *panel, int64_t chunk, int lane,
                   uint8_t codes[CHUNK]);
void qb_read_row(const qb_weight *weight, int64_t row, float *out);

/* matmul.c: false if there is no memory for the scratch. */
bool qb_matmul(const qb_isa *isa, const qb_weight *weight, qb_dtype dtype, int64_t rows,
               const uint8_t *x, uint8_t *y, int threads);

/* threads.c */
const char *qb_find_threads(void);
int qb_claim_threads(int wanted);
void qb_release_threads(int claimed);
void qb_share(qb_work *work, qb_block *block, int64_t items, int64_t least, int threads);

/* portable.c, avx2.c, avxvnni.c, avx512.c, neon.c */
qb_work qb_prepare_portable, qb_multiply_portable, qb_prepare_avx2, qb_multiply_avx2,
    qb_multiply_avxvnni, qb_multiply_avx512, qb_prepare_neon, qb_multiply_neon;

static inline int64_t qb_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t qb_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t qb_ceil(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t qb_size(int64_t dtype) { return dtype == FLOAT32 ? 4 : 2; }
static inline int64_t qb_step_bytes(qb_kind kind) { return 8 + CHUNK * (int64_t)kind; }

/* The end of the group that begins at input `start`. */
static inline int64_t qb_group_end(const qb_shape *shape, int64_t start) {
    return qb_min(start + shape->group_size, shape->inputs);
}

#pragma GCC visibility pop
#endif
