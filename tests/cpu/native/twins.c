/* Runs every instruction set against the portable twin, to the bit, without Python.
 * Buffers have their exact sizes, so a sanitizer sees any stray access. Prints what it ran. */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"
#include "floats.h"

static uint64_t state = 1;

static uint32_t draw(uint32_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 33) % limit;
}

static float uniform(void) { return (float)draw(1 << 20) / (1 << 19) - 1; }

#define PICK(...) ((int64_t[]){__VA_ARGS__})[draw(sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t))]

/* `extreme` puts every code at one end of the range and its zero point at the other. */
static uint8_t *make_weight(qb_weight *weight, const qb_shape *shape, bool extreme) {
    if (!qb_describe(weight, shape, NULL)) abort();
    uint8_t *data = malloc((size_t)(weight->panels * weight->panel_bytes));
    const uint32_t top = (1u << shape->bits) - 1;
    for (int64_t p = 0; p < weight->panels; p++) {
        uint8_t *panel = data + p * weight->panel_bytes;
        const bool high = draw(2);
        for (int64_t i = weight->codes_at; i < weight->panel_bytes; i++)
            panel[i] = (uint8_t)(extreme ? 255 * high : draw(256));
        for (int64_t i = 0; i < weight->zeros_at / qb_size(shape->scale_dtype); i++) {
            qb_store(panel, i, (qb_dtype)shape->scale_dtype, uniform() / 64);
            if (shape->has_offsets)
                qb_store(panel + weight->offsets_at, i, (qb_dtype)shape->offset_dtype, uniform());
        }
        for (int64_t i = weight->zeros_at; i < weight->offsets_at; i++)
            panel[i] = (uint8_t)(extreme ? top * !high : draw(top + 1));
        for (int64_t i = weight->multipliers_at; i < weight->codes_at; i++)
            panel[i] = (uint8_t)draw(shape->multiplier_type == E8M0 ? 140 : 256);
    }
    /* E4M3's NaN is refused before it gets here. */
    for (int64_t i = 0; shape->has_levels && shape->bits == 8 && i < weight->panels; i++)
        for (int64_t at = weight->codes_at; at < weight->panel_bytes; at++)
            data[i * weight->panel_bytes + at] -= (data[i * weight->panel_bytes + at] & 127) == 127;
    weight->data = data;
    return data;
}

static uint8_t *make_input(int64_t rows, int64_t inputs, qb_dtype dtype) {
    static const float sizes[] = {1, 1, 1, 1, 0, 1e-41f, 1e-20f, 1e-6f, 3e4f, 1e30f, 3e38f};
    uint8_t *x = malloc((size_t)(rows * inputs * qb_size(dtype)));
    for (int64_t row = 0; row < rows; row++) {
        const float size = sizes[draw(sizeof sizes / sizeof *sizes)];
        const uint32_t style = draw(8);
        for (int64_t k = 0; k < inputs; k++) {
            float value = style == 0 ? 1 : style == 1 ? -1 : uniform();
            if (style == 2 && draw(50)) value *= 1e-5f;
            qb_store(x, row * inputs + k, dtype, value * size);
        }
        if (style == 3) qb_store(x, row * inputs + draw(inputs), dtype, draw(2) ? NAN : -INFINITY);
    }
    return x;
}

static bool same(const uint8_t *a, const uint8_t *b, int64_t count, qb_dtype dtype) {
    for (int64_t i = 0; i < count; i++) {
        float u = qb_load(a, i, dtype), v = qb_load(b, i, dtype);
        if (u != v && !(isnan(u) && isnan(v))) {
            printf("value %lld is %a, not %a\n", (long long)i, u, v);
            return false;
        }
    }
    return true;
}

/* Q2_K, Q4_K, Q5_K, Q6_K, MXFP4 and NVFP4 have kernels of their own. */
static void use_named_scheme(qb_shape *shape) {
    static const int64_t schemes[][5] = {
        {2, 16, UNSIGNED, 4, 0}, {4, 32, UNSIGNED, 6, 0}, {5, 32, UNSIGNED, 6, 0},
        {6, 16, SIGNED, 8, 0},   {4, 32, E8M0, 8, 5},     {4, 16, E4M3, 8, 5}};
    const int64_t *s = schemes[draw(6)];
    shape->bits = s[0], shape->group_size = qb_min(s[1], shape->inputs);
    shape->multiplier_type = s[2], shape->multiplier_bits = s[3], shape->level_bits = s[4];
    shape->has_zeros = 0, shape->has_offsets = s[2] == UNSIGNED, shape->has_levels = s[4] > 0;
    shape->level_step = 0.5, shape->is_halved = shape->group_size == 16;
    for (int code = 0; code < 16; code++) shape->levels[code] = (float)draw(25) / 2 - 6;
}

static bool agrees(const qb_isa *isa, const qb_isa *twin) {
    qb_shape shape = {.inputs = PICK(1, 7, 32, 33, 96, 128, 200, 300, 416),
                      .outputs = PICK(1, 15, 16, 17, 40),
                      .bits = PICK(2, 3, 4, 4, 4, 5, 6, 8, 8),
                      .scale_dtype = draw(3)};
    int64_t group_size = PICK(3, 16, 32, 48, 64, 96, 100, 128, 1000);
    shape.group_size = qb_min(shape.inputs, group_size);
    shape.has_levels = shape.bits % 4 == 0 && !draw(3);
    shape.has_zeros = !shape.has_levels && draw(2);
    shape.has_offsets = !shape.has_levels && !shape.has_zeros && draw(2);
    shape.offset_dtype = draw(3);
    if (!shape.has_zeros && draw(2)) {
        shape.multiplier_type = PICK(UNSIGNED, SIGNED, E8M0, E4M3);
        shape.multiplier_bits = shape.multiplier_type < E8M0 ? PICK(4, 6, 8) : 8;
        shape.block_shift = draw(5);
    }
    for (int code = 0; code < 16; code++) shape.levels[code] = uniform();
    if (shape.has_levels && shape.bits == 4 && draw(3)) {
        shape.level_bits = PICK(5, 8), shape.level_step = 0.5;
        for (int code = 0; code < 16; code++)
            shape.levels[code] = (float)(int)(uniform() * ((1 << (shape.level_bits - 1)) - 1)) / 2;
    }
    if (!draw(3)) use_named_scheme(&shape);
    const int64_t rows = draw(30) ? PICK(1, 1, 2, 3, 4, 5, 7, 8, 15, 17) : 131;
    const qb_dtype dtype = (qb_dtype)draw(3);
    const size_t size = (size_t)(rows * shape.outputs * qb_size(dtype));
    qb_weight weight;
    uint8_t *data = make_weight(&weight, &shape, !draw(4));
    uint8_t *x = make_input(rows, shape.inputs, dtype), *got = malloc(size), *want = malloc(size);
    bool good = qb_matmul(isa, &weight, dtype, rows, x, got, 1) &&
                qb_matmul(twin, &weight, dtype, rows, x, want, 1) &&
                same(got, want, rows * shape.outputs, dtype);
    if (!good)
        printf("%s differs: %d rows of dtype %d, %d->%d, %d bits in groups of %d, kind %d\n",
               isa->name, (int)rows, dtype, (int)shape.inputs, (int)shape.outputs, (int)shape.bits,
               (int)shape.group_size, weight.kind);
    free(data), free(x), free(got), free(want);
    return good;
}

/* A random step of a decoder. Everything that it points to is freed by `free_all`. */
static void *owned[256];
static int owned_count;

static void *own(int64_t bytes) { return owned[owned_count++] = calloc(1, (size_t)bytes); }

static void free_all(void) {
    while (owned_count) free(owned[--owned_count]);
}

static void *make_floats(int64_t count, qb_dtype dtype, float size) {
    uint8_t *values = own(count * qb_size(dtype));
    for (int64_t k = 0; k < count; k++) qb_store(values, k, dtype, uniform() * size);
    return values;
}

static qb_vector make_vector(int64_t width, bool is_there) {
    const qb_dtype dtype = (qb_dtype)draw(3);
    return (qb_vector){is_there ? make_floats(width, dtype, 1) : NULL, dtype};
}

static qb_norm make_norm(int64_t width, bool is_there) {
    const qb_vector weight = make_vector(width, is_there), bias = make_vector(width, draw(2));
    return (qb_norm){weight, bias, draw(2), 1e-5, 1};
}

static qb_projection make_projection(int64_t outputs, int64_t inputs) {
    qb_part *part = own(sizeof *part);
    part->shape = (qb_shape){.inputs = inputs, .outputs = outputs, .bits = PICK(0, 4)};
    part->shape.group_size = qb_min(inputs, 32);
    part->shape.scale_dtype = draw(3);
    qb_weight weight;
    if (part->shape.bits)
        part->data = owned[owned_count++] = make_weight(&weight, &part->shape, false);
    else
        part->data = make_floats(outputs * inputs, (qb_dtype)part->shape.scale_dtype, 0.2f);
    part->bias = make_vector(outputs, draw(2));
    return (qb_projection){part, 1, outputs};
}

static qb_model *make_model(void) {
    qb_model *m = own(sizeof *m);
    qb_layer *layer = own(sizeof *layer);
    const int64_t experts = PICK(0, 3);
    qb_mlp *mlps = own(qb_max(experts, 1) * (int64_t)sizeof *mlps);
    m->layers = layer, m->depth = m->rotary_tables = 1, m->dtype = draw(3);
    m->hidden = PICK(7, 32, 50), m->width = PICK(6, 16, 80), m->widest_mlp = PICK(5, 32, 41);
    m->kv_heads = PICK(1, 2), m->heads = m->kv_heads * PICK(1, 2, 5);
    m->rotary_width = PICK(4, m->width), m->rotates_neighbours = draw(2);
    m->activation = draw(4), m->is_parallel = draw(2), m->attention_cap = PICK(0, 3);
    m->active_experts = 2, m->residual_scale = 1;
    m->norm = make_norm(m->hidden, true), m->head = make_projection(19, m->hidden);
    layer->before_attention = make_norm(m->hidden, true);
    layer->before_mlp = make_norm(m->hidden, true);
    layer->key_norm = make_norm(m->width, draw(2));
    layer->qkv = make_projection((m->heads + 2 * m->kv_heads) * m->width, m->hidden);
    layer->out = make_projection(m->hidden, m->heads * m->width);
    if (experts) layer->router = make_projection(experts, m->hidden);
    for (int64_t e = 0; e < qb_max(experts, 1); e++) {
        mlps[e].up = make_projection(m->widest_mlp * PICK(1, 2), m->hidden);
        mlps[e].down = make_projection(m->hidden, m->widest_mlp);
    }
    layer->mlps = mlps, layer->window = PICK(0, 0, 5, 129), layer->scaling = 0.3;
    return m;
}

/* The logits of a prompt and one more token. */
static float *decode(const qb_isa *isa, const qb_model *m, const float *x, const float *rotary,
                     int64_t rows) {
    const int64_t page_bytes = m->kv_heads * qb_head_bytes(qb_padded(m->width));
    uint8_t *pages[] = {own(page_bytes), own(page_bytes)}, *const *lists[] = {pages};
    float *copy = memcpy(own(4 * rows * m->hidden), x, (size_t)(4 * rows * m->hidden));
    float *hidden = own(4 * rows * m->hidden), *logits = own(4 * rows * m->head.outputs);
    for (int64_t at = 0, count = rows - 1; at < rows; at += count, count = 1) {
        const qb_run run = {count, count, at, at, lists, rotary};
        const qb_batch batch = {m, &run, 1, copy + at * m->hidden, hidden,
                                logits + at * m->head.outputs};
        if (!qb_decode(isa, &batch, 1)) abort();
    }
    return logits;
}

static bool decodes_alike(const qb_isa *isa, const qb_isa *twin) {
    const qb_model *m = make_model();
    const int64_t rows = PICK(2, 5, 18, 18, 135);
    const float *x = make_floats(rows * m->hidden, FLOAT32, 1);
    const float *rotary = make_floats(m->rotary_width / 2 + 1, FLOAT32, 1);
    const float *got = decode(isa, m, x, rotary, rows), *want = decode(twin, m, x, rotary, rows);
    const bool good = isfinite(*want) && same((const uint8_t *)got, (const uint8_t *)want,
                                              rows * m->head.outputs, FLOAT32);
    if (!good) printf("%s decodes %d rows differently\n", isa->name, (int)rows);
    free_all();
    return good;
}

int main(int count, char **arguments) {
    const int cases = count > 1 ? atoi(arguments[1]) : 0;
    const qb_isa *const *twin = qb_isas;
    while (twin[1]) twin++;
    for (const qb_isa *const *isa = qb_isas; *isa; isa++) {
#ifndef QB_EMULATED
        if (!(*isa)->supported()) continue;
#endif
        for (int i = 0; i < cases && isa != twin; i++)
            if (!agrees(*isa, *twin) || (i % 10 == 0 && !decodes_alike(*isa, *twin))) return 1;
        puts((*isa)->name);
    }
    return 0;
}
