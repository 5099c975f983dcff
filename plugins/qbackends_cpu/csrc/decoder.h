/* One step of a whole decoder-only transformer. structs.py fills these in, field for field.
 *
 * A step takes runs of rows, each the next tokens of one sequence. All arithmetic is in float32,
 * and a row's bits depend on nothing but its own sequence: not on the other runs, on how a prompt
 * was cut into runs, or on the threads.
 *
 * A sequence's cache is a list of pages of 128 tokens for each distinct attention window. A page
 * holds this for each of that window's blocks and key-value heads, with the width padded to 16:
 *
 *     keys [8][width][16]   values [128][width]   key scales [128]   value scales [128]
 *
 * Keys and values are float16 and always finite. A scale is a float32 power of two, which brings
 * a token into float16's range, or NaN for a token that was not finite.
 */
#ifndef QB_DECODER_H
#define QB_DECODER_H

#include "qb.h"

#pragma GCC visibility push(hidden)

enum { PAGE = 128, MAX_WIDTH = 512, QUERIES = 6 };

typedef enum { SILU, GELU, GELU_TANH, RELU } qb_activation;

/* A parameter where the model keeps it. `data` is NULL if there is none. */
typedef struct {
    const uint8_t *data;
    int64_t dtype;
} qb_vector;

/* Multiplies by `offset + weight`. There is no norm if there is no weight. */
typedef struct {
    qb_vector weight, bias;
    int64_t is_centered;
    double eps, offset;
} qb_norm;

/* A linear layer. With 0 bits it is a float matrix [outputs][inputs] of `scale_dtype`. */
typedef struct {
    qb_shape shape;
    const uint8_t *data;
    const int64_t *order; /* of the inputs, or NULL */
    qb_vector bias;
} qb_part;

/* Linear layers that read one input, with their outputs side by side. */
typedef struct {
    const qb_part *parts;
    int64_t count, outputs;
} qb_projection;

/* `up` gives the gates and then the values, or only the values. */
typedef struct {
    qb_projection up, down;
} qb_mlp;

typedef struct {
    qb_norm before_attention, query_norm, key_norm, after_attention, before_mlp, after_mlp;
    qb_projection qkv, out, router;
    const qb_mlp *mlps; /* one, or one for each output of the router */
    int64_t window, rotary; /* 0 is no window, and -1 no rotary table */
    int64_t pages, page_offset; /* which list of pages, and where in each page */
    double scaling;
} qb_layer;

typedef struct {
    const qb_layer *layers;
    int64_t depth, dtype, hidden, heads, kv_heads, width, widest_mlp;
    int64_t rotary_tables, rotary_width, rotates_neighbours, interleaves_qkv;
    int64_t activation, is_parallel, active_experts, normalizes_experts;
    double attention_cap, residual_scale;
    qb_norm norm;
    qb_projection head;
} qb_model;

typedef struct {
    int64_t rows, kept, cached, position;
    uint8_t *const *const *pages;
    const float *rotary; /* for each table: rotary_width / 2 frequencies, then a factor */
} qb_run;

/* `x` is [rows][hidden], and is overwritten. The results have the last `kept` rows of each run. */
typedef struct {
    const qb_model *model;
    const qb_run *runs;
    int64_t count;
    float *x, *hidden, *logits; /* without `logits`, the head is left out */
} qb_batch;

/* The softmax of one query over some keys: `width` unnormalized values follow it. */
typedef struct {
    float peak, total, padding[PANEL - 2];
    float values[];
} qb_mix;

/* Up to QUERIES queries against one head of one page. Query i sees tokens [first[i], last[i]). */
typedef struct {
    const uint8_t *head, *next; /* `next` is to be prefetched, with `head`'s values, or NULL */
    const float *queries;
    int64_t count, width;
    int32_t first[QUERIES], last[QUERIES];
    float cap;
} qb_lookup;

/* What an instruction set supplies besides its quantized products: see vector_decoder.h. */
struct qb_float_kernels {
    void (*normalize)(const qb_norm *norm, const float *x, float *y, int64_t width);
    void (*activate)(qb_activation kind, const float *x, const float *times, float *y,
                     int64_t width);
    float (*compress)(const float *x, uint16_t *y, int64_t width, qb_dtype dtype);
    void (*attend)(const qb_lookup *lookup, qb_mix *mixes);
    void (*merge)(qb_mix *into, const qb_mix *from, int64_t width);
    void (*dense)(const qb_part *part, const float *x, int64_t rows, float *y, int64_t stride,
                  int64_t first, int64_t last);
};

/* A step in progress. */
typedef struct {
    const qb_isa *isa;
    qb_team *team;
    const qb_batch *batch;
    const qb_model *model;
    bool failed; /* for want of memory */
} qb_call;

/* Which run a row belongs to, and which of its rows it is. */
typedef struct {
    const qb_run *run;
    int64_t index;
} qb_place;

/* attention.c. Caches every row of `qkv`, and attends for all rows or only for the kept ones. */
void qb_rotary_tables(const qb_model *model, const qb_place *place, float *tables);
void qb_attention(qb_call *call, const qb_layer *layer, const qb_place *places, int64_t rows,
                  const float *tables, float *qkv, bool only_kept, float *y);

/* projection.c */
void qb_project(qb_call *call, const qb_projection *projection, const float *x, int64_t rows,
                float *y);

/* mlp.c. `scratch` has 3 * widest_mlp floats for each row. */
void qb_feed_forward(qb_call *call, const qb_layer *layer, const float *x, int64_t rows,
                     float *scratch, float *y);

/* decoder.c. False if there is no memory. */
bool qb_decode(const qb_isa *isa, const qb_batch *batch, int threads);
void *qb_allocate(qb_call *call, int64_t count, int64_t size);
void qb_free(void *memory);

static inline int64_t qb_padded(int64_t width) { return qb_ceil(width, PANEL) * PANEL; }
static inline int64_t qb_values_at(int64_t width) { return 2 * PAGE * width; }
static inline int64_t qb_scales_at(int64_t width) { return 4 * PAGE * width; }
static inline int64_t qb_head_bytes(int64_t width) { return qb_scales_at(width) + 8 * PAGE; }

static inline qb_mix *qb_mix_at(qb_mix *mixes, int64_t index, int64_t width) {
    return (qb_mix *)((float *)mixes + index * (PANEL + width));
}

/* The rows of `width` floats that are worth handing to a thread. */
static inline int64_t qb_least_rows(int64_t width) { return qb_ceil(4096, width); }

#pragma GCC visibility pop
#endif
