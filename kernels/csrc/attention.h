// Causal attention over paged keys and values, the same code for prefill and decode.
//
// Positions are taken in spans that start at multiples of SPAN, whatever the block size or the
// chunk, with a running softmax. A position that a query may not see gets weight 0, which leaves
// every sum as it was, so a query's result does not depend on the queries beside it.

#define SPAN (PANEL * PANEL_GROUP)
#define TASK_QUERIES 96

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
INLINE void locate_span(page_row rows[SPAN], const kv_pages *pages, const int32_t *blocks,
                        int64_t head, int64_t start, int64_t first, int64_t last) {
    memset(rows, 0, SPAN * sizeof *rows);
    int64_t position = MAX(start, first), stop = MIN(start + SPAN, last + 1);
    int64_t block = position / pages->block_size, token = position % pages->block_size;
    for (; position < stop; block++, token = 0) {
        page_row row = row_at(pages, blocks[block], head, 0, token);
        for (; token < pages->block_size && position < stop; token++, row = next_row(pages, row))
            rows[position++ - start] = row;
    }
}

// How a span's keys are laid out for `multiply`: bfloat16 pairs as stored, or else float32.
INLINE dtype key_format(const kv_pages *pages) {
    return pages->dtype == BFLOAT16 && pages->width % 2 == 0 ? BFLOAT16 : FLOAT32;
}

// Lays a span out for `multiply`: keys as [words][SPAN], values as float32 [SPAN][padded].
// `staged` is room for LANES keys.
INLINE void gather_span(float *keys, float *values, float *staged, const page_row rows[SPAN],
                        const page_row next[SPAN], const attention_args *a, dtype type) {
    const kv_pages *pages = &a->pages;
    const bool pairs = type == BFLOAT16 && key_format(pages) == BFLOAT16;
    const int64_t dim = pages->width, words = pairs ? dim / 2 : dim;
    const int64_t value_dim = a->value_width, padded = ROUND_UP(value_dim, SPAN);
    const int64_t row_bytes = dim * size_of(type);
    const int64_t to_value = (pages->planes - 1) * pages->strides.plane * size_of(type);
    const int64_t to_value_scale = (pages->planes - 1) * pages->scale_strides.plane;
    static const float zeros[MAX_HEAD_DIM];
    for (int first = 0; first < SPAN; first += LANES) {
        const float *sources[LANES];
        for (int i = 0; i < LANES; i++) {
            const page_row row = rows[first + i];
            const char *upcoming = next[first + i].data;
            for (int64_t line = 0; upcoming && line < row_bytes; line += 64) {
                __builtin_prefetch(upcoming + line, 0, 2);
                __builtin_prefetch(upcoming + to_value + line, 0, 2);
            }
            float *value = values + (first + i) * padded, *key = staged + i * ROUND_UP(dim, LANES);
            if (!row.data) {
                widen_row(value, zeros, value_dim, FLOAT32, 1);
                sources[i] = zeros;
                continue;
            }
            widen_row(value, row.data + to_value, value_dim, type,
                      is_scaled(type) ? row.scale[to_value_scale] : 1);
            const bool stored_as_words = pairs || type == FLOAT32;
            sources[i] = key;
            if (!stored_as_words)
                widen_row(key, row.data, dim, type, is_scaled(type) ? *row.scale : 1);
            else if (words % LANES) widen_row(key, row.data, words, FLOAT32, 1);
            else sources[i] = (const float *)row.data;
        }
        for (int64_t word = 0; word < words; word += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = load(sources[i] + word);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                store(keys + (word + i) * SPAN + first, square[i]);
        }
    }
}

// A hidden value is multiplied by 0, so one that is not finite would spoil the tokens before it,
// and their cached blocks. A score can be hidden, so the value's scores take the fault.
static void move_fault_to_scores(float *value, int64_t dim, float *scores, int64_t queries) {
    if (all_finite(value, dim)) return;
    memset(value, 0, dim * sizeof(float));
    for (int64_t q = 0; q < queries; q++) scores[q * SPAN] = NAN;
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
    const int64_t dim = pages->width, key_floats = ROUND_UP(dim, LANES);
    const int64_t value_dim = a->value_width, padded = ROUND_UP(value_dim, SPAN);
    const int64_t group = a->query_heads / pages->heads;
    const int32_t *blocks = a->block_table + a->table_starts[run.sequence];
    const float scale = a->scale;

    const int64_t floats = (SPAN + run.count) * (key_floats + padded) + LANES * key_floats;
    float *keys = thread_scratch((floats + run.count * SPAN) * sizeof(float));
    float *values = keys + SPAN * key_floats, *queries = values + SPAN * padded;
    float *sums = queries + run.count * key_floats, *scores = sums + run.count * padded;
    float *staged = scores + run.count * SPAN;
    if (padded != value_dim) memset(values, 0, SPAN * padded * sizeof(float));
    memset(sums, 0, run.count * padded * sizeof(float));

    float peaks[TASK_QUERIES], totals[TASK_QUERIES];
    int64_t offsets[TASK_QUERIES], oldest[TASK_QUERIES], newest[TASK_QUERIES];
    for (int q = 0; q < run.count; q++) {
        int64_t row = a->row_starts[run.sequence] + (run.first + q) / group;
        int64_t head = run.head * group + (run.first + q) % group;
        const float *query = row_of(a->queries, row) + head * dim;
        offsets[q] = (row * a->query_heads + head) * value_dim;
        newest[q] = a->positions[row];
        oldest[q] = a->window ? MAX(0, newest[q] - a->window + 1) : 0;
        peaks[q] = -1e30f, totals[q] = 0;
        for (int64_t i = 0; i < dim; i++) queries[q * dim + i] = query[i] * scale;
    }

    const int64_t first = oldest[0], last = newest[run.count - 1];
    page_row located[2][SPAN];
    int current = 0;
    locate_span(located[current], pages, blocks, run.head, first / SPAN * SPAN, first, last);
    for (int64_t start = first / SPAN * SPAN; start <= last; start += SPAN, current ^= 1) {
        page_row *rows = located[current], *next = located[current ^ 1];
        locate_span(next, pages, blocks, run.head, start + SPAN, first, last);
        WITH_CONSTANT_DTYPE(pages->dtype, type,
                            gather_span(keys, values, staged, rows, next, a, type))

        multiply(&(product){.x = queries, .x_stride = dim, .rows = run.count, .depth = dim,
                            .weight = (const char *)keys, .panels = PANEL_GROUP,
                            .panel_bytes = PANEL * 4, .step_bytes = SPAN * 4,
                            .out = scores, .out_stride = SPAN},
                 key_format(pages));
        for (int64_t at = MAX(start, first); at < MIN(start + SPAN, last + 1); at++)
            if (at > newest[0] || at < oldest[run.count - 1])
                move_fault_to_scores(values + (at - start) * padded, value_dim,
                                     scores + (at - start), run.count);
        for (int q = 0; q < run.count; q++)
            update_softmax(scores + q * SPAN, oldest[q] - start, newest[q] - start, &peaks[q],
                           &totals[q], sums + q * padded, value_dim);
        multiply(&(product){.x = scores, .x_stride = SPAN, .rows = run.count,
                            .depth = MIN(SPAN, last + 1 - start),
                            .weight = (const char *)values, .panels = padded / PANEL,
                            .panel_bytes = PANEL * 4, .step_bytes = padded * 4,
                            .out = sums, .out_stride = padded, .resume = true},
                 FLOAT32);
    }

    for (int q = 0; q < run.count; q++) {
        // A fault fills the head with NaN, whether it came through a score or through a value.
        const float *sum = sums + q * padded, total = all_finite(sum, value_dim) ? totals[q] : NAN;
        for (int64_t i = 0; i < value_dim; i++) a->out[offsets[q] + i] = sum[i] / total;
    }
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
