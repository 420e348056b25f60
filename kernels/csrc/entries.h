// Caches of one head whose entries may stand for several tokens: finds, makes and stores entries.

// The entries that one row reads: those listed in `chosen`, or else a run from `first`.
typedef struct {
    const entry_cache *cache;
    const int32_t *blocks, *chosen;
    int64_t first, count;
} entry_list;

// Of a row that is not padding.
INLINE const int32_t *blocks_of(const entry_cache *cache, const step_rows *step, int64_t row) {
    int64_t low = 0, high = step->sequences;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (step->row_starts[middle] <= row) low = middle;
        else high = middle;
    }
    return cache->block_table + cache->table_starts[low];
}

INLINE int64_t real_rows(const step_rows *step) { return step->row_starts[step->sequences]; }

INLINE entry_list entries_of(const entry_source *source, const step_rows *step, int64_t row) {
    const int64_t stop = (step->positions[row] + 1) / source->cache.tokens_per_entry;
    const int64_t first = MAX(source->first, source->window ? stop - source->window : 0);
    entry_list list = {&source->cache, blocks_of(&source->cache, step, row), NULL, first,
                       MAX(stop - first, 0)};
    if (source->chosen) {
        list.chosen = source->chosen + row * source->chosen_stride;
        list.count = MIN(list.count, source->most_chosen);
    }
    return list;
}

// Positions fit in 32 bits, which divide faster.
INLINE page_row entry_at(const entry_cache *cache, const int32_t *blocks, int64_t entry) {
    const uint32_t run = cache->tokens_per_entry, size = cache->block_tokens;
    const uint32_t last = (entry + 1) * run - 1;
    return row_at(&cache->pages, blocks[last / size], 0, 0, last % size / run);
}

// The span of the list's entries from its `start`-th on, of which there is at least one.
static void locate_entries(span *s, fetch_list *ahead, const entry_list *list, int64_t start,
                           int64_t value_width) {
    const kv_pages *pages = &list->cache->pages;
    const char **ends[4] = {ahead->lines, ahead->lines + 1, ahead->lines + 2, ahead->lines + 3};
    s->first = 0, s->stop = MIN(SPAN, list->count - start);
    for (int at = 0; at < s->stop; at++) {
        const int64_t entry = list->chosen ? list->chosen[start + at] : list->first + start + at;
        const page_row row = entry_at(list->cache, list->blocks, entry);
        const char ***end = ends + at / QUARTER;
        s->keys[at] = row.data, s->scales[at] = row.scale;
        *end = list_lines(*end, row.data, pages->width * size_of(pages->dtype));
        if (row.scale) *end = list_lines(*end, row.scale, sizeof(float));
    }
    finish_span(s, ahead, ends, pages->width, value_width);
}

static void append_entries_task(const void *args, int64_t row) {
    const append_entries_args *a = args;
    const kv_pages *pages = &a->cache.pages;
    const int64_t slot = a->slots[row], size = a->cache.block_tokens;
    const int64_t run = a->cache.tokens_per_entry;
    if (slot < 0 || (a->positions[row] + 1) % run) return;
    for (int64_t plane = 0; plane < pages->planes; plane++)
        write_row(pages, row_at(pages, slot / size, 0, plane, slot % size / run),
                  row_of(a->x, row) + plane * pages->width);
}

static void append_entries(const void *args) {
    parallel_for(((const append_entries_args *)args)->rows, append_entries_task, args);
}

static void compress_task(const void *args, int64_t row) {
    const compress_args *a = args;
    const kv_pages *pages = &a->cache.pages;
    const int64_t stop = a->step.positions[row] + 1, width = a->width, runs = pages->width / width;
    float *out = memset(a->out + row * width, 0, width * sizeof(float));
    if (row >= real_rows(&a->step) || stop % a->run) return;

    const int32_t *blocks = blocks_of(&a->cache, &a->step, row);
    const int64_t start = stop - runs * a->run, first = MAX(start, 0), count = stop - first;
    const float *values[count], *biases[count];
    for (int64_t i = 0; i < count; i++) {
        const int64_t column = (first + i - start) / a->run * width;
        values[i] = (const float *)entry_at(&a->cache, blocks, first + i).data + column;
        biases[i] = a->bias + (first + i) % a->run * pages->width + column;
    }
    for (int64_t at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        vec gates[count], peak = splat(-INFINITY), total = splat(0), sum = splat(0);
        for (int64_t i = 0; i < count; i++) {
            const vec gate = load_some(values[i] + pages->strides.plane + at, left, 0);
            gates[i] = gate + load_some(biases[i] + at, left, 0);
            peak = larger(peak, gates[i]);
        }
        for (int64_t i = 0; i < count; i++) {
            const vec weight = exponential(gates[i] - peak);
            total += weight;
            sum = multiply_add(weight, load_some(values[i] + at, left, 0), sum);
        }
        store_some(out + at, left, sum / total);
    }
}

static void compress(const void *args) {
    parallel_for(((const compress_args *)args)->step.rows, compress_task, args);
}
