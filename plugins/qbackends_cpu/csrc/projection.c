/* The decoder's linear layers: quantized or float, with their biases and act-order. */
#include "decoder.h"
#include "floats.h"

enum { MOST_TOGETHER = 4 };

typedef struct {
    const qb_isa *isa;
    const qb_part *part;
    const float *x;
    float *y;
    int64_t rows, stride;
} layer_call;

static void reorder_rows(void *context, int64_t first, int64_t last) {
    const layer_call *c = context;
    const int64_t inputs = c->part->shape.inputs;
    for (int64_t row = first; row < last; row++)
        for (int64_t k = 0; k < inputs; k++)
            c->y[row * inputs + k] = c->x[row * inputs + c->part->order[k]];
}

static void multiply_floats(void *context, int64_t first, int64_t last) {
    const layer_call *c = context;
    c->isa->floats->dense(c->part, c->x, c->rows, c->y, c->stride, first, last);
}

static void add_bias(void *context, int64_t first, int64_t last) {
    const layer_call *c = context;
    const qb_vector bias = c->part->bias;
    const int64_t outputs = c->part->shape.outputs;
    for (int64_t row = first; row < last; row++)
        for (int64_t k = 0; k < outputs; k++)
            c->y[row * c->stride + k] += qb_load(bias.data, k, bias.dtype);
}

/* Multiplies by the first of `count` parts, and by those after it that can share its input.
 * Returns how many it did. */
static int64_t multiply_parts(qb_call *call, layer_call c, int64_t count) {
    const qb_part *parts = c.part;
    if (!parts->shape.bits) {
        qb_share(call->team, multiply_floats, &c, parts->shape.outputs, PANEL);
        return 1;
    }
    qb_product products[MOST_TOGETHER];
    int64_t done = 0;
    for (; done < qb_min(count, MOST_TOGETHER); c.y += parts[done++].shape.outputs) {
        if (!parts[done].shape.bits || parts[done].order != parts->order) break;
        qb_describe(&products[done].weight, &parts[done].shape, parts[done].data);
        products[done].y = (uint8_t *)c.y, products[done].stride = c.stride;
    }
    c.y = parts->order ? qb_allocate(call, c.rows, 4 * parts->shape.inputs) : NULL;
    if (c.y) qb_share(call->team, reorder_rows, &c, c.rows, qb_least_rows(parts->shape.inputs));
    const uint8_t *x = (const uint8_t *)(c.y ? c.y : c.x);
    if (!qb_multiply(call->isa, call->team, products, done, FLOAT32, c.rows, x)) call->failed = true;
    qb_free(c.y);
    return done;
}

void qb_project(qb_call *call, const qb_projection *projection, const float *x, int64_t rows,
                float *y) {
    layer_call c = {call->isa, projection->parts, x, y, rows, projection->outputs};
    for (int64_t left = projection->count, done = 0; left > 0; left--, done--) {
        if (!done) done = multiply_parts(call, c, left);
        const int64_t outputs = c.part->shape.outputs;
        if (c.part->bias.data) qb_share(call->team, add_bias, &c, rows, qb_least_rows(outputs));
        c.y += outputs, c.part++;
    }
}
