/* Causal attention over a paged cache. Each page gets a softmax of its own, and a query's pages are
 * merged in order. So they can be done by one thread or by several, with the same bits. */
#include "decoder.h"
#include "floats.h"

/* The queries of a tile read each page while it is in the cache of the processor. */
enum { TILE_QUERIES = 8 * QUERIES, TILES_PER_THREAD = 4 };

/* Consecutive queries of one run that share a key-value head. They are counted token by token, and
 * within a token head by head. */
typedef struct {
    const qb_run *run;
    int64_t kv_head, first, count;
    int64_t row, y_row;    /* of the run's first token, in the input and in the result */
    int64_t first_page, pages;
    int64_t item, partial; /* where its items start, and its pages' mixes if it is split */
} tile;

typedef struct {
    const qb_float_kernels *kernels;
    const qb_model *model;
    const qb_layer *layer;
    const qb_place *places;
    const float *tables;
    int64_t rows, group, width; /* `group` heads share a key-value head; `width` is padded */
    float *qkv, *y, *queries;   /* `queries` is [kv_heads][rows][group][width] */
    qb_mix *mixes, *partials;   /* `mixes` is in the same order */
    tile *tiles;
} attention;

/* For each table, the cosines and then the sines at this row's position. */
void qb_rotary_tables(const qb_model *model, const qb_place *place, float *tables) {
    const int64_t half = model->rotary_width / 2;
    const float *rotary = place->run->rotary;
    for (int64_t t = 0; t < model->rotary_tables; t++, rotary += half + 1, tables += 2 * half)
        for (int64_t k = 0; k < half; k++) {
            const float angle = (float)(place->run->position + place->index) * rotary[k];
            tables[k] = cosf(angle) * rotary[half], tables[half + k] = sinf(angle) * rotary[half];
        }
}

static inline void rotate_pairs(float *restrict low, float *restrict high, int64_t step,
                                const float *restrict table, int64_t half) {
    for (int64_t k = 0; k < half; k++) {
        const float a = low[k * step], b = high[k * step], cos = table[k], sin = table[half + k];
        low[k * step] = a * cos - b * sin, high[k * step] = b * cos + a * sin;
    }
}

static void normalize_and_rotate(const attention *a, const qb_norm *norm, int64_t row, float *x) {
    const qb_model *model = a->model;
    const int64_t half = model->rotary_width / 2;
    if (norm->weight.data) a->kernels->normalize(norm, x, x, model->width);
    if (a->layer->rotary < 0) return;
    const float *table = a->tables + (row * model->rotary_tables + a->layer->rotary) * 2 * half;
    if (model->rotates_neighbours)
        rotate_pairs(x, x + 1, 2, table, half);
    else
        rotate_pairs(x, x + half, 1, table, half);
}

static uint8_t *cached_head(const attention *a, const qb_run *run, int64_t page, int64_t kv_head) {
    const qb_layer *layer = a->layer;
    return run->pages[layer->pages][page] + layer->page_offset + kv_head * qb_head_bytes(a->width);
}

/* An item is one key-value head of one row: its queries are laid out, and the rest is cached. */
static void prepare_heads(void *context, int64_t first, int64_t last) {
    const attention *a = context;
    const qb_model *model = a->model;
    const int64_t width = model->width, padded = a->width;
    const float scaling = (float)a->layer->scaling;
    for (int64_t item = first; item < last; item++) {
        const int64_t kv_head = item / a->rows, row = item % a->rows;
        float *all = a->qkv + row * a->layer->qkv.outputs;
        float *q = all + kv_head * (a->group + 2 * model->interleaves_qkv) * width;
        float *k = model->interleaves_qkv ? q + a->group * width
                                          : all + (model->heads + kv_head) * width;
        const float *v = k + (model->interleaves_qkv ? 1 : model->kv_heads) * width;
        for (int64_t head = 0; head < a->group; head++, q += width) {
            float *to = a->queries + (item * a->group + head) * padded;
            normalize_and_rotate(a, &a->layer->query_norm, row, q);
            for (int64_t d = 0; d < width; d++) to[d] = q[d] * scaling;
            for (int64_t d = width; d < padded; d++) to[d] = 0;
        }
        normalize_and_rotate(a, &a->layer->key_norm, row, k);
        const qb_run *run = a->places[row].run;
        const int64_t token = run->cached + a->places[row].index, slot = token % PAGE;
        uint8_t *head = cached_head(a, run, token / PAGE, kv_head);
        uint16_t key[MAX_WIDTH], *keys = (uint16_t *)head + slot / PANEL * PANEL * padded;
        uint16_t *value = (uint16_t *)(head + qb_values_at(padded)) + slot * padded;
        float *scales = (float *)(head + qb_scales_at(padded));
        scales[slot] = a->kernels->compress(k, key, width, (qb_dtype)model->dtype);
        scales[PAGE + slot] = a->kernels->compress(v, value, width, (qb_dtype)model->dtype);
        for (int64_t d = 0; d < padded; d++) keys[d * PANEL + slot % PANEL] = key[d];
    }
}

/* Query `query` of a run sees the tokens [first_seen, last_seen). */
static int64_t last_seen(const attention *a, const qb_run *run, int64_t query) {
    return run->cached + query / a->group + 1;
}

static int64_t first_seen(const attention *a, const qb_run *run, int64_t query) {
    return a->layer->window ? qb_max(0, last_seen(a, run, query) - a->layer->window) : 0;
}

static bool sees(const attention *a, const qb_run *run, int64_t query, int64_t page) {
    return first_seen(a, run, query) < (page + 1) * PAGE && last_seen(a, run, query) > page * PAGE;
}

static int64_t query_index(const attention *a, const tile *t, int64_t query) {
    return (t->kv_head * a->rows + t->row) * a->group + query;
}

/* Takes one page's mix into the query's own. */
static void add_page(const attention *a, const tile *t, int64_t query, int64_t page,
                     const qb_mix *mix) {
    qb_mix *into = qb_mix_at(a->mixes, query_index(a, t, query), a->width);
    if (page == first_seen(a, t->run, query) / PAGE)
        memcpy(into, mix, sizeof *mix + 4 * (size_t)a->width);
    else
        a->kernels->merge(into, mix, a->width);
}

static qb_mix *partial_mix(const attention *a, const tile *t, int64_t query, int64_t page) {
    const int64_t index = t->partial + (page - t->first_page) * t->count + query - t->first;
    return qb_mix_at(a->partials, index, a->width);
}

static void attend_page(const attention *a, const tile *t, int64_t page) {
    _Alignas(LINE) float own[QUERIES * (PANEL + MAX_WIDTH)];
    int64_t query = t->first, end = t->first + t->count;
    while (query < end && !sees(a, t->run, query, page)) query++;
    while (query < end && !sees(a, t->run, end - 1, page)) end--;
    qb_lookup lookup = {.head = cached_head(a, t->run, page, t->kv_head), .width = a->width,
                        .cap = (float)a->model->attention_cap};
    lookup.next = page + 1 < t->first_page + t->pages
                      ? cached_head(a, t->run, page + 1, t->kv_head)
                      : lookup.head;
    for (; query < end; query += lookup.count, lookup.next = NULL) {
        lookup.count = qb_ceil(end - query, qb_ceil(end - query, QUERIES));
        lookup.queries = a->queries + query_index(a, t, query) * a->width;
        for (int64_t i = 0; i < lookup.count; i++) {
            lookup.first[i] = (int32_t)qb_max(0, first_seen(a, t->run, query + i) - page * PAGE);
            lookup.last[i] = (int32_t)qb_min(PAGE, last_seen(a, t->run, query + i) - page * PAGE);
        }
        a->kernels->attend(&lookup, t->partial < 0 ? (qb_mix *)own : partial_mix(a, t, query, page));
        for (int64_t i = 0; t->partial < 0 && i < lookup.count; i++)
            add_page(a, t, query + i, page, qb_mix_at((qb_mix *)own, i, a->width));
    }
}

static void write_tile(const attention *a, const tile *t) {
    const int64_t width = a->model->width;
    for (int64_t query = t->first; query < t->first + t->count; query++) {
        for (int64_t page = t->first_page; t->partial >= 0 && page < t->first_page + t->pages; page++)
            if (sees(a, t->run, query, page))
                add_page(a, t, query, page, partial_mix(a, t, query, page));
        const qb_mix *mix = qb_mix_at(a->mixes, query_index(a, t, query), a->width);
        const int64_t head = t->kv_head * a->group + query % a->group;
        float *y = a->y + ((t->y_row + query / a->group) * a->model->heads + head) * width;
        const float factor = 1 / mix->total;
        for (int64_t d = 0; d < width; d++) y[d] = mix->values[d] * factor;
    }
}

/* An item is a whole tile, or one page of a tile that is split. */
static void attend_items(void *context, int64_t first, int64_t last) {
    const attention *a = context;
    const tile *t = a->tiles;
    for (int64_t item = first; item < last; item++) {
        while (t[1].item <= item) t++;
        if (t->partial >= 0) {
            attend_page(a, t, t->first_page + item - t->item);
            continue;
        }
        for (int64_t page = 0; page < t->pages; page++) attend_page(a, t, t->first_page + page);
        write_tile(a, t);
    }
}

static void write_split_tiles(void *context, int64_t first, int64_t last) {
    const attention *a = context;
    for (const tile *t = a->tiles + first; t < a->tiles + last; t++)
        if (t->partial >= 0) write_tile(a, t);
}

static int64_t cut_tiles(const attention *a, const qb_batch *batch, bool only_kept) {
    int64_t count = 0, row = 0, y_row = 0;
    for (const qb_run *run = batch->runs; run < batch->runs + batch->count; run++) {
        const int64_t skipped = only_kept ? run->rows - run->kept : 0, end = run->rows * a->group;
        y_row -= skipped;
        for (int64_t kv_head = 0; kv_head < a->model->kv_heads; kv_head++)
            for (int64_t first = skipped * a->group; first < end; first += TILE_QUERIES) {
                tile *t = &a->tiles[count++];
                *t = (tile){.run = run, .kv_head = kv_head, .first = first, .row = row,
                            .count = qb_min(TILE_QUERIES, end - first), .y_row = y_row};
                t->first_page = first_seen(a, run, first) / PAGE;
                t->pages = qb_ceil(last_seen(a, run, first + t->count - 1), PAGE) - t->first_page;
            }
        row += run->rows, y_row += run->rows;
    }
    return count;
}

void qb_attention(qb_call *call, const qb_layer *layer, const qb_place *places, int64_t rows,
                  const float *tables, float *qkv, bool only_kept, float *y) {
    const qb_model *model = call->model;
    const int64_t width = qb_padded(model->width), queries = rows * model->heads;
    const int64_t threads = qb_team_size(call->team), mix_bytes = 4 * (PANEL + width);
    attention a = {call->isa->floats, model, layer, places, tables, rows,
                   model->heads / model->kv_heads, width, qkv, y, NULL, NULL, NULL, NULL};
    a.queries = qb_allocate(call, queries, 4 * width);
    a.mixes = qb_allocate(call, queries, mix_bytes);
    a.tiles = qb_allocate(call, call->batch->count * model->kv_heads + queries / TILE_QUERIES + 1,
                          sizeof(tile));
    if (!call->failed) {
        qb_share(call->team, prepare_heads, &a, model->kv_heads * rows, PANEL);
        const int64_t count = cut_tiles(&a, call->batch, only_kept);
        int64_t items = 0, partials = 0, pages = 0;
        for (int64_t i = 0; i < count; i++) pages += a.tiles[i].pages;
        /* A tile of few queries is split if it would be a large part of one thread's work. */
        for (tile *t = a.tiles; t < a.tiles + count; t++) {
            const bool is_split = threads > 1 && t->pages > 1 && t->count <= PANEL &&
                                  t->pages * threads * TILES_PER_THREAD > pages;
            t->item = items, t->partial = is_split ? partials : -1;
            items += is_split ? t->pages : 1, partials += is_split ? t->pages * t->count : 0;
        }
        a.tiles[count].item = items;
        if (partials) a.partials = qb_allocate(call, partials, mix_bytes);
        if (!call->failed) qb_share(call->team, attend_items, &a, items, 1);
        if (!call->failed && partials)
            qb_share(call->team, write_split_tiles, &a, count, qb_ceil(256 * count, partials));
    }
    qb_free(a.queries), qb_free(a.mixes), qb_free(a.tiles), qb_free(a.partials);
}
