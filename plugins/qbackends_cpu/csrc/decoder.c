/* The step itself: the blocks in order, the residual stream, the last norm and the head. */
#include <stdlib.h>

#include "decoder.h"
#include "floats.h"

/* Memory that starts on a cache line, or NULL, which marks the call as failed. glibc's aligned_alloc
 * cannot reuse a freed block of the same size, so with it a long prompt grows the heap at each step. */
void *qb_allocate(qb_call *call, int64_t count, int64_t size) {
    uint8_t *memory = malloc((size_t)(count * size + LINE));
    if (!memory) {
        call->failed = true;
        return NULL;
    }
    const uint8_t skipped = (uint8_t)(LINE - (uintptr_t)memory % LINE);
    memory[skipped - 1] = skipped;
    return memory + skipped;
}

void qb_free(void *memory) {
    if (memory) free((uint8_t *)memory - ((uint8_t *)memory)[-1]);
}

/* x += after(y), and then normed = before(x). A NULL `y` or `before` leaves its part out. */
typedef struct {
    const qb_call *call;
    float *x, *y, *normed;
    const qb_norm *after, *before;
} residual;

static void add_and_normalize(void *context, int64_t first, int64_t last) {
    const residual *r = context;
    const qb_float_kernels *kernels = r->call->isa->floats;
    const int64_t width = r->call->model->hidden;
    const float scale = (float)r->call->model->residual_scale;
    for (int64_t at = first * width; at < last * width; at += width) {
        float *restrict x = r->x + at;
        if (r->y) {
            float *restrict y = r->y + at;
            if (r->after->weight.data) kernels->normalize(r->after, y, y, width);
            for (int64_t k = 0; k < width; k++) x[k] += y[k] * scale;
        }
        if (r->before) kernels->normalize(r->before, x, r->normed + at, width);
    }
}

static void update(const qb_call *call, int64_t rows, float *y, const qb_norm *after,
                   const qb_norm *before, float *normed) {
    residual r = {call, call->batch->x, y, normed, after, before};
    qb_share(call->team, add_and_normalize, &r, rows, qb_least_rows(call->model->hidden));
}

/* Moves the kept rows of the residual stream to its start, and counts them. */
static int64_t keep_rows(const qb_batch *batch) {
    const int64_t width = batch->model->hidden;
    int64_t row = 0, kept = 0;
    for (const qb_run *run = batch->runs; run < batch->runs + batch->count; kept += run++->kept) {
        row += run->rows;
        memmove(batch->x + kept * width, batch->x + (row - run->kept) * width,
                (size_t)(4 * run->kept * width));
    }
    return kept;
}

static void run_layers(qb_call *call, const qb_place *places, int64_t rows, const float *tables,
                       float *normed, float *y, float *scratch) {
    const qb_model *model = call->model;
    const qb_batch *batch = call->batch;
    update(call, rows, NULL, NULL, &model->layers->before_attention, normed);
    for (int64_t index = 0; index < model->depth && !call->failed; index++) {
        const qb_layer *layer = &model->layers[index];
        /* Past the last block's keys and values, only the kept rows are of any use. */
        const bool is_last = index == model->depth - 1;
        float *mixed = scratch + rows * layer->qkv.outputs;
        qb_project(call, &layer->qkv, normed, rows, scratch);
        qb_attention(call, layer, places, rows, tables, scratch, is_last, mixed);
        if (is_last && !(rows = keep_rows(batch))) return;
        qb_project(call, &layer->out, mixed, rows, y);
        if (model->is_parallel) update(call, rows, NULL, NULL, &layer->before_mlp, normed);
        update(call, rows, y, &layer->after_attention,
               model->is_parallel ? NULL : &layer->before_mlp, normed);
        qb_feed_forward(call, layer, normed, rows, scratch, y);
        update(call, rows, y, &layer->after_mlp,
               is_last ? &model->norm : &layer[1].before_attention, is_last ? batch->hidden : normed);
    }
    if (!batch->logits || call->failed) return;
    /* The head gets what it would get from the model's own forward: values of the model's dtype. */
    for (int64_t k = 0; model->dtype != FLOAT32 && k < rows * model->hidden; k++) {
        uint8_t rounded[4];
        qb_store(rounded, 0, (qb_dtype)model->dtype, batch->hidden[k]);
        batch->hidden[k] = qb_load(rounded, 0, model->dtype);
    }
    qb_project(call, &model->head, batch->hidden, rows, batch->logits);
}

static int64_t count_rows(const qb_batch *batch) {
    int64_t rows = 0;
    for (int64_t i = 0; i < batch->count; i++) rows += batch->runs[i].rows;
    return rows;
}

static void lead_step(qb_team *team, void *argument) {
    qb_call *call = argument;
    const qb_model *model = call->model;
    const qb_batch *batch = call->batch;
    const int64_t rows = count_rows(batch), table = model->rotary_tables * model->rotary_width;
    const int64_t attention = 2 * (model->heads + model->kv_heads) * model->width;
    call->team = team;
    qb_place *places = qb_allocate(call, rows, sizeof(qb_place));
    float *tables = qb_allocate(call, rows, 4 * table);
    float *normed = qb_allocate(call, rows, 4 * model->hidden);
    float *y = qb_allocate(call, rows, 4 * model->hidden);
    float *scratch = qb_allocate(call, rows, 4 * qb_max(attention, 3 * model->widest_mlp));
    if (!call->failed) {
        int64_t row = 0;
        for (const qb_run *run = batch->runs; run < batch->runs + batch->count; run++)
            for (int64_t index = 0; index < run->rows; index++, row++) {
                places[row] = (qb_place){run, index};
                qb_rotary_tables(model, &places[row], tables + row * table);
            }
        run_layers(call, places, rows, tables, normed, y, scratch);
    }
    qb_free(places), qb_free(tables), qb_free(normed), qb_free(y), qb_free(scratch);
}

bool qb_decode(const qb_isa *isa, const qb_batch *batch, int threads) {
    const qb_model *model = batch->model;
    qb_call call = {.isa = isa, .batch = batch, .model = model};
    const double weights = (double)(model->depth * model->hidden) * (double)model->widest_mlp;
    qb_with_team(lead_step, &call, threads, 2 * weights * (double)count_rows(batch), true);
    return !call.failed;
}
