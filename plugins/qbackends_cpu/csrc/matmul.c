/* Products of one input: blocks of its rows are rounded into scratch, then multiplied by every
 * panel. Weights that need the same rounding share it, and one call on the threads. */
#include <stdlib.h>

#include "qb.h"

enum {
    BLOCK_BYTES = 256 << 10, /* of prepared inputs, which stay in the L2 cache */
    LEAST_ROWS = 32,         /* fewer would not repay decoding the weight again */
    RUN_BYTES = 16 << 10,    /* weight bytes times rows that are worth handing to a thread */
};

static int64_t prepared_row_bytes(const qb_weight *weight) {
    int64_t bytes = 0;
    EACH_SPAN(span, &weight->shape) bytes += qb_span_bytes(weight->kind, span.count);
    return bytes;
}

/* Blocks of about equal size, in whole tiles. */
static int64_t block_rows(int64_t rows, int64_t row_bytes) {
    int64_t most = qb_min(MAX_ROWS, qb_max(LEAST_ROWS, BLOCK_BYTES / row_bytes / 8 * 8));
    return qb_min(rows, qb_ceil(qb_ceil(rows, qb_ceil(rows, most)), 8) * 8);
}

/* A block, from row `row` on, for weights whose panels are counted as one run. */
typedef struct {
    qb_block block;
    const qb_isa *isa;
    const qb_product *products;
    int64_t row;
} siblings;

static void prepare_rows(void *context, int64_t first, int64_t last) {
    siblings *all = context;
    all->isa->prepare(&all->block, first, last);
}

static void multiply_each(void *context, int64_t first, int64_t last) {
    const siblings *all = context;
    qb_block own = all->block;
    for (const qb_product *product = all->products; last > 0; product++) {
        const int64_t panels = product->weight.panels;
        if (qb_max(first, 0) < panels) {
            own.weight = &product->weight, own.stride = product->stride;
            own.y = product->y + all->row * own.stride * qb_size(own.dtype);
            all->isa->multiply(&own, qb_max(first, 0), qb_min(last, panels));
        }
        first -= panels, last -= panels;
    }
}

static bool multiply_alike(const qb_isa *isa, qb_team *team, const qb_product *products,
                           int64_t count, qb_dtype dtype, int64_t rows, const uint8_t *x) {
    const qb_weight *weight = &products->weight;
    int64_t panels = 0;
    for (int64_t i = 0; i < count; i++) panels += products[i].weight.panels;
    if (rows == 0 || panels == 0) return true;
    const int64_t row_bytes = prepared_row_bytes(weight);
    const int64_t most = block_rows(rows, row_bytes);
    siblings all = {{.weight = weight, .dtype = dtype}, isa, products, 0};
    qb_block *block = &all.block;
    block->spans = malloc((size_t)(most * row_bytes));
    if (!block->spans) return false;
    const int64_t together = most == 1 ? STREAMS : 1;
    const int64_t least = qb_ceil(RUN_BYTES, weight->panel_bytes * most * together) * together;
    for (; all.row < rows; all.row += most) {
        block->rows = qb_min(most, rows - all.row);
        block->x = x + all.row * weight->shape.inputs * qb_size(dtype);
        qb_share(team, prepare_rows, &all, block->rows, 8);
        qb_share(team, multiply_each, &all, panels, least);
    }
    free(block->spans);
    return true;
}

static bool round_alike(const qb_weight *a, const qb_weight *b) {
    return a->kind == b->kind && a->top == b->top && a->shape.is_halved == b->shape.is_halved &&
           a->shape.group_size == b->shape.group_size;
}

bool qb_multiply(const qb_isa *isa, qb_team *team, const qb_product *products, int64_t count,
                 qb_dtype dtype, int64_t rows, const uint8_t *x) {
    for (int64_t run; count > 0; products += run, count -= run) {
        for (run = 1; run < count && round_alike(&products->weight, &products[run].weight);) run++;
        if (!multiply_alike(isa, team, products, run, dtype, rows, x)) return false;
    }
    return true;
}

typedef struct {
    const qb_isa *isa;
    qb_product product;
    qb_dtype dtype;
    int64_t rows;
    const uint8_t *x;
    bool done;
} lone_product;

static void lead_product(qb_team *team, void *argument) {
    lone_product *p = argument;
    p->done = qb_multiply(p->isa, team, &p->product, 1, p->dtype, p->rows, p->x);
}

bool qb_matmul(const qb_isa *isa, const qb_weight *weight, qb_dtype dtype, int64_t rows,
               const uint8_t *x, uint8_t *y, int threads) {
    lone_product p = {isa, {*weight, y, weight->shape.outputs}, dtype, rows, x, false};
    const double bytes = (double)(weight->panels * weight->panel_bytes);
    qb_with_team(lead_product, &p, threads, bytes * (double)rows, false);
    return p.done;
}
