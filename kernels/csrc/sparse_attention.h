// Attention over entries that each row has a list of. A task takes some heads of one row through
// its lists in order, a span at a time, so a result depends on no other row.

typedef struct {
    const sparse_attention_args *args;
    int64_t pieces; // of each row's heads
} sparse_job;

static void sparse_attention_task(const void *context, int64_t task) {
    const sparse_job *job = context;
    const sparse_attention_args *a = job->args;
    const kv_pages *shape = &a->sources[0].cache.pages;
    const int64_t dim = shape->width, value_dim = a->value_width;
    const int64_t row = task / job->pieces, piece = task % job->pieces;
    const int64_t first = a->heads * piece / job->pieces;
    const int64_t count = a->heads * (piece + 1) / job->pieces - first;
    const float scale = a->scale;

    strided_rows queries = {.stride = ROUND_UP(dim, LANES)};
    strided_rows sums = {.stride = ROUND_UP(value_dim, SPAN)};
    const int64_t floats = count * (SPAN + sums.stride + queries.stride);
    strip *gathered = thread_scratch(sizeof(strip) + floats * sizeof(float) +
                                     fetch_list_capacity(shape) * sizeof(char *));
    float *scores = (float *)(gathered + 1), peaks[TASK_QUERIES];
    sums.data = scores + count * SPAN, queries.data = row_of(sums, count);
    fetch_list ahead = {.lines = (const char **)(scores + floats)};
    memset(sums.data, 0, count * sums.stride * sizeof(float));
    vec totals[TASK_QUERIES];
    for (int q = 0; q < count; q++) {
        const float *query = row_of(a->queries, row) + (first + q) * dim;
        peaks[q] = -1e30f, totals[q] = splat(0);
        if (a->sinks) peaks[q] = MAX(peaks[q], a->sinks[first + q]), totals[q][0] = 1;
        for (int64_t i = 0; i < dim; i++) row_of(queries, q)[i] = query[i] * scale;
    }

    for (int64_t source = 0; source < a->source_count; source++) {
        const entry_list list = entries_of(&a->sources[source], &a->step, row);
        const kv_pages *pages = &list.cache->pages;
        span spans[2];
        if (list.count) locate_entries(&spans[0], &ahead, &list, 0, value_dim);
        for (int64_t start = 0, i = 0; start < list.count; start += SPAN, i++) {
            const span *s = &spans[i % 2];
            if (start + SPAN < list.count)
                locate_entries(&spans[1 - i % 2], &ahead, &list, start + SPAN, value_dim);
            score_span(scores, queries, count, pages, s, &ahead, *gathered);
            for (int q = 0; q < count; q++)
                update_softmax(scores + q * SPAN, 0, s->stop - 1, &peaks[q], &totals[q],
                               row_of(sums, q), value_dim);
            add_values(sums, scores, count, value_dim, pages, s, &ahead, 0, *gathered);
        }
    }
    float *out = a->out + (row * a->heads + first) * value_dim;
    for (int q = 0; q < count; q++)
        finish_softmax(out + q * value_dim, row_of(sums, q), totals[q], value_dim);
}

static void sparse_attention(const void *args) {
    const sparse_attention_args *a = args;
    const int64_t rows = real_rows(&a->step);
    if (!rows) return;
    // More heads share more of the gathering; fewer keep every thread busy.
    const int64_t pieces = MAX(CEIL_DIV(a->heads, TASK_QUERIES), CEIL_DIV(team_size(), rows));
    const sparse_job job = {a, MIN(pieces, a->heads)};
    parallel_for(rows * job.pieces, sparse_attention_task, &job);
}
