/* The feed-forward half of a block: one MLP, or a mixture of experts. */
#include <math.h>
#include "decoder.h"

typedef struct {
    const qb_call *call;
    const float *x;
    float *y;
    int64_t width;
    bool is_gated;
} activation;

static void activate_rows(void *context, int64_t first, int64_t last) {
    const activation *a = context;
    for (int64_t row = first; row < last; row++) {
        const float *x = a->x + row * a->width * (1 + a->is_gated);
        a->call->isa->floats->activate((qb_activation)a->call->model->activation, x,
                                       a->is_gated ? x + a->width : NULL, a->y + row * a->width,
                                       a->width);
    }
}

/* `y` may be `x`. */
static void run_mlp(qb_call *call, const qb_mlp *mlp, const float *x, int64_t rows, float *scratch,
                    float *y) {
    const int64_t width = mlp->down.parts->shape.inputs;
    activation a = {call, scratch, scratch + rows * mlp->up.outputs, width, mlp->up.outputs > width};
    qb_project(call, &mlp->up, x, rows, scratch);
    qb_share(call->team, activate_rows, &a, rows, qb_least_rows(width));
    qb_project(call, &mlp->down, a.y, rows, y);
}

/* Turns a row of the router's logits into the weights of its experts, with -1 for those not used.
 * A row with NaN gives NaN to the first experts. */
static void route(const qb_model *model, float *logits, float *weights, int64_t experts) {
    float peak = -INFINITY, total = 0, chosen = 0;
    for (int64_t e = 0; e < experts; e++) peak = fmaxf(peak, logits[e]), weights[e] = -1;
    for (int64_t e = 0; e < experts; e++) total += logits[e] = expf(logits[e] - peak);
    for (int64_t k = 0; k < model->active_experts; k++) {
        int64_t best = -1;
        for (int64_t e = 0; e < experts; e++)
            if (weights[e] == -1 && (best < 0 || logits[e] > logits[best])) best = e;
        chosen += weights[best] = logits[best] / total;
    }
    for (int64_t e = 0; model->normalizes_experts && e < experts; e++)
        if (weights[e] != -1) weights[e] /= chosen;
}

/* Each expert takes its rows together. A row adds up its experts in the order of their numbers. */
static void run_experts(qb_call *call, const qb_layer *layer, const float *x, int64_t rows,
                        float *scratch, float *y) {
    const int64_t experts = layer->router.outputs, hidden = call->model->hidden;
    float *logits = qb_allocate(call, rows, 4 * (2 * experts + hidden));
    if (!logits) return;
    float *weights = logits + rows * experts, *taken = weights + rows * experts;
    qb_project(call, &layer->router, x, rows, logits);
    for (int64_t row = 0; row < rows; row++)
        route(call->model, logits + row * experts, weights + row * experts, experts);
    memset(y, 0, (size_t)(4 * rows * hidden));
    for (int64_t e = 0; e < experts; e++) {
        int64_t count = 0;
        for (int64_t row = 0; row < rows; row++)
            if (weights[row * experts + e] != -1)
                memcpy(taken + count++ * hidden, x + row * hidden, (size_t)(4 * hidden));
        if (count) run_mlp(call, &layer->mlps[e], taken, count, scratch, taken);
        const float *result = taken;
        for (int64_t row = 0; row < rows; row++) {
            const float weight = weights[row * experts + e];
            if (weight == -1) continue;
            for (int64_t k = 0; k < hidden; k++) y[row * hidden + k] += weight * result[k];
            result += hidden;
        }
    }
    qb_free(logits);
}

void qb_feed_forward(qb_call *call, const qb_layer *layer, const float *x, int64_t rows,
                     float *scratch, float *y) {
    if (layer->router.count)
        run_experts(call, layer, x, rows, scratch, y);
    else
        run_mlp(call, layer->mlps, x, rows, scratch, y);
}
