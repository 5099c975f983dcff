/* One product: blocks of rows are rounded into scratch, then multiplied by every panel. */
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

bool qb_matmul(const qb_isa *isa, const qb_weight *weight, qb_dtype dtype, int64_t rows,
               const uint8_t *x, uint8_t *y, int threads, bool turns) {
    const qb_shape *shape = &weight->shape;
    if (rows == 0 || shape->outputs == 0) return true;
    const int64_t row_bytes = prepared_row_bytes(weight);
    const int64_t most = block_rows(rows, row_bytes);
    qb_block block = {.weight = weight, .dtype = dtype};
    block.spans = malloc((size_t)(most * row_bytes));
    if (!block.spans) return false;
    const int64_t panel_work = weight->panel_bytes * most;
    const int64_t together = most == 1 ? STREAMS : 1;
    const int64_t least = qb_ceil(RUN_BYTES, panel_work * together) * together;
    const double work = (double)panel_work * (double)weight->panels;
    const qb_team team = qb_claim_threads(threads, turns, work);
    for (int64_t row = 0; row < rows; row += most) {
        block.rows = qb_min(most, rows - row);
        block.x = x + row * shape->inputs * qb_size(dtype);
        block.y = y + row * shape->outputs * qb_size(dtype);
        qb_share(isa->prepare, &block, block.rows, 8, team.threads);
        qb_share(isa->multiply, &block, weight->panels, least, team.threads);
    }
    qb_release_threads(team);
    free(block.spans);
    return true;
}
