// Causal attention over paged keys and values, the same code for prefill and decode.
//
// Positions are taken in spans that start at multiples of SPAN, whatever the block size or the
// chunk, with a running softmax. A position that a query may not see gets weight 0, which leaves
// every sum as it was, so a query's result does not depend on the queries beside it.

#define SPAN (PANEL * PANEL_GROUP)
#define TASK_QUERIES 96

INLINE int64_t page_bytes(const kv_pages *pages) {
    return pages->block_size * pages->head_dim * size_of(pages->dtype);
}

INLINE char *key_row(const kv_pages *pages, int64_t block, int64_t head, int64_t token) {
    int64_t page = block * pages->block_stride + head * pages->head_stride;
    return (char *)pages->data + (page + token * pages->head_dim) * size_of(pages->dtype);
}

// A run of the queries that share one sequence and one KV head. Query i belongs to token
// i / group and to query head i % group of that KV head.
typedef struct {
    int32_t sequence, head, first, count;
} query_run;

typedef struct {
    const attention_args *args;
    const query_run *runs;
} attention_job;

// The key rows of the span at `start`. Positions outside first..last may hold anything, NaN
// included, and are left null.
INLINE void locate_span(const char *rows[SPAN], const kv_pages *pages, const int32_t *blocks,
                        int64_t head, int64_t start, int64_t first, int64_t last) {
    memset(rows, 0, SPAN * sizeof *rows);
    int64_t position = MAX(start, first), stop = MIN(start + SPAN, last + 1);
    int64_t block = position / pages->block_size, token = position % pages->block_size;
    for (; position < stop; position++) {
        rows[position - start] = key_row(pages, blocks[block], head, token);
        if (++token == pages->block_size) token = 0, block++;
    }
}

// Lays a span out for `multiply`: keys as [words][SPAN], values as float32 [SPAN][padded].
// A key word is a bfloat16 pair as stored, or else a float32.
INLINE void gather_span(float *keys, float *values, const char *rows[SPAN], const char *next[SPAN],
                        const kv_pages *pages, int64_t padded, dtype type) {
    const int64_t dim = pages->head_dim, words = type == BFLOAT16 ? dim / 2 : dim;
    const int64_t value_offset = page_bytes(pages), row_bytes = dim * size_of(type);
    static const float zeros[MAX_HEAD_DIM];
    for (int first = 0; first < SPAN; first += LANES) {
        float staged[LANES][MAX_HEAD_DIM];
        const void *sources[LANES];
        for (int i = 0; i < LANES; i++) {
            const char *row = rows[first + i], *upcoming = next[first + i];
            for (int64_t line = 0; upcoming && line < row_bytes; line += 64) {
                __builtin_prefetch(upcoming + line, 0, 2);
                __builtin_prefetch(upcoming + value_offset + line, 0, 2);
            }
            const void *value = row ? (const void *)(row + value_offset) : zeros;
            widen_row(values + (first + i) * padded, value, dim, type);
            sources[i] = row ? (const void *)row : zeros;
            if (row && (type == FLOAT16 || words % LANES)) {
                widen_row(staged[i], row, words, type == FLOAT16 ? FLOAT16 : FLOAT32);
                sources[i] = staged[i];
            }
        }
        for (int64_t word = 0; word < words; word += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = load((const float *)sources[i] + word);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                store(keys + (word + i) * SPAN + first, square[i]);
        }
    }
}

// Turns one query's scores into weights, and rescales what it has summed so far to match.
// The query sees the span's positions first..last.
INLINE void update_softmax(float *scores, int first, int last, float *peak, float *total,
                           float *sums, int64_t dim) {
    vec best = splat(*peak);
    for (int i = 0; i < SPAN; i += LANES) {
        vec score = load(scores + i);
        if (i < first || i + LANES > last) {
            ivec position = {EACH_LANE(COUNTING, i)};
            score = choose((position >= first) & (position <= last), score, splat(-INFINITY));
            store(scores + i, score);
        }
        best = larger(best, score);
    }
    float new_peak = largest_lane(best);
    vec added = splat(0);
    for (int i = 0; i < SPAN; i += LANES) {
        vec weight = exponential(load(scores + i) - new_peak);
        store(scores + i, weight);
        added += weight;
    }
    if (new_peak != *peak) {
        vec decay = exponential(splat(*peak - new_peak));
        for (int64_t i = 0; i < dim; i += LANES) store(sums + i, load(sums + i) * decay);
        *total *= decay[0];
        *peak = new_peak;
    }
    *total += sum_of_lanes(added);
}

static void attention_task(const void *context, int64_t task) {
    const attention_job *job = context;
    const attention_args *a = job->args;
    const kv_pages *pages = &a->pages;
    const query_run run = job->runs[task];
    const int64_t dim = pages->head_dim, padded = ROUND_UP(dim, SPAN);
    const int64_t group = a->query_heads / pages->heads;
    const int32_t *blocks = a->block_table + a->table_starts[run.sequence];
    const float scale = a->scale;

    const int64_t floats = 2 * (SPAN + run.count) * padded + run.count * SPAN;
    float *keys = thread_scratch(floats * sizeof(float));
    float *values = keys + SPAN * padded, *queries = values + SPAN * padded;
    float *sums = queries + run.count * padded, *scores = sums + run.count * padded;
    if (padded != dim) memset(values, 0, SPAN * padded * sizeof(float));
    memset(sums, 0, run.count * padded * sizeof(float));

    float peaks[TASK_QUERIES], totals[TASK_QUERIES];
    int64_t offsets[TASK_QUERIES], oldest[TASK_QUERIES], newest[TASK_QUERIES];
    for (int q = 0; q < run.count; q++) {
        int64_t row = a->row_starts[run.sequence] + (run.first + q) / group;
        offsets[q] = (row * a->query_heads + run.head * group + (run.first + q) % group) * dim;
        newest[q] = a->positions[row];
        oldest[q] = a->window ? MAX(0, newest[q] - a->window + 1) : 0;
        peaks[q] = -1e30f, totals[q] = 0;
        for (int64_t i = 0; i < dim; i++) queries[q * dim + i] = a->queries[offsets[q] + i] * scale;
    }

    const int64_t first = oldest[0], last = newest[run.count - 1];
    const char *located[2][SPAN];
    int current = 0;
    locate_span(located[current], pages, blocks, run.head, first / SPAN * SPAN, first, last);
    for (int64_t start = first / SPAN * SPAN; start <= last; start += SPAN, current ^= 1) {
        const char **rows = located[current], **next = located[current ^ 1];
        locate_span(next, pages, blocks, run.head, start + SPAN, first, last);
        switch (pages->dtype) { // a constant in each copy
        case BFLOAT16: gather_span(keys, values, rows, next, pages, padded, BFLOAT16); break;
        case FLOAT16: gather_span(keys, values, rows, next, pages, padded, FLOAT16); break;
        default: gather_span(keys, values, rows, next, pages, padded, FLOAT32);
        }

        multiply(&(product){.x = queries, .x_stride = dim, .rows = run.count, .depth = dim,
                            .weight = (const char *)keys, .panels = PANEL_GROUP,
                            .panel_bytes = PANEL * 4, .step_bytes = SPAN * 4,
                            .out = scores, .out_stride = SPAN},
                 pages->dtype == BFLOAT16 ? BFLOAT16 : FLOAT32);
        for (int q = 0; q < run.count; q++)
            update_softmax(scores + q * SPAN, oldest[q] - start, newest[q] - start, &peaks[q],
                           &totals[q], sums + q * padded, dim);
        multiply(&(product){.x = scores, .x_stride = SPAN, .rows = run.count,
                            .depth = MIN(SPAN, last + 1 - start),
                            .weight = (const char *)values, .panels = padded / PANEL,
                            .panel_bytes = PANEL * 4, .step_bytes = padded * 4,
                            .out = sums, .out_stride = padded, .resume = true},
                 FLOAT32);
    }

    for (int q = 0; q < run.count; q++)
        for (int64_t i = 0; i < dim; i++) a->out[offsets[q] + i] = sums[q * padded + i] / totals[q];
}

static void attention(const void *args) {
    const attention_args *a = args;
    const int64_t heads = a->pages.heads, group = a->query_heads / heads;
    // Longer runs share more of the gathering; shorter ones keep every thread busy.
    int64_t all_queries = a->row_starts[a->sequences] * a->query_heads;
    int64_t longest = MIN(TASK_QUERIES, CEIL_DIV(all_queries, team_size()));

    query_run batch[512];
    attention_job job = {a, batch};
    int64_t count = 0;
    for (int64_t head = 0; head < heads; head++)
        for (int64_t sequence = 0; sequence < a->sequences; sequence++) {
            int64_t queries = (a->row_starts[sequence + 1] - a->row_starts[sequence]) * group;
            for (int64_t first = 0; first < queries; first += longest) {
                batch[count++] = (query_run){sequence, head, first, MIN(longest, queries - first)};
                if (count < (int64_t)(sizeof batch / sizeof *batch)) continue;
                parallel_for(count, attention_task, &job);
                count = 0;
            }
        }
    parallel_for(count, attention_task, &job);
}
