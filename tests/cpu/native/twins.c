/* Runs every instruction set against the portable twin, to the bit, without Python.
 * Buffers have their exact sizes, so a sanitizer sees any stray access. Prints what it ran. */
#include <stdio.h>
#include <stdlib.h>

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
        for (int64_t i = 0; i < weight->groups * PANEL; i++) {
            qb_store(panel, i, (qb_dtype)shape->scale_dtype, uniform() / 64);
            if (shape->has_zeros)
                panel[weight->zeros_at + i] = (uint8_t)(extreme ? top * !high : draw(top + 1));
        }
    }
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

static bool agrees(const qb_isa *isa, const qb_isa *twin) {
    qb_shape shape = {.inputs = PICK(1, 7, 32, 33, 96, 128, 200, 300, 416),
                      .outputs = PICK(1, 15, 16, 17, 40),
                      .bits = PICK(2, 3, 4, 4, 4, 8, 8),
                      .scale_dtype = draw(3)};
    int64_t group_size = PICK(3, 16, 32, 48, 64, 96, 100, 128, 1000);
    shape.group_size = qb_min(shape.inputs, group_size);
    shape.has_levels = shape.bits == 4 && !draw(3);
    shape.has_zeros = !shape.has_levels && draw(2);
    for (int code = 0; code < 16; code++) shape.levels[code] = uniform();
    const int64_t rows = draw(30) ? PICK(1, 1, 2, 3, 4, 5, 7, 8, 15, 17) : 131;
    const qb_dtype dtype = (qb_dtype)draw(3);
    const size_t size = (size_t)(rows * shape.outputs * qb_size(dtype));
    qb_weight weight;
    uint8_t *data = make_weight(&weight, &shape, !draw(4));
    uint8_t *x = make_input(rows, shape.inputs, dtype), *got = malloc(size), *want = malloc(size);
    bool good = qb_matmul(isa, &(qb_product){weight, got}, 1, dtype, rows, x, 1, false) &&
                qb_matmul(twin, &(qb_product){weight, want}, 1, dtype, rows, x, 1, false) &&
                same(got, want, rows * shape.outputs, dtype);
    if (!good)
        printf("%s differs: %d rows of dtype %d, %d->%d, %d bits in groups of %d, kind %d\n",
               isa->name, (int)rows, dtype, (int)shape.inputs, (int)shape.outputs, (int)shape.bits,
               (int)shape.group_size, weight.kind);
    free(data), free(x), free(got), free(want);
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
            if (!agrees(*isa, *twin)) return 1;
        puts((*isa)->name);
    }
    return 0;
}
