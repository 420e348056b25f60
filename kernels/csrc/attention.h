// Causal attention over paged keys and values, the same code for prefill and decode.
//
// Positions are taken in spans that start at multiples of SPAN, whatever the block size or the
// chunk, with a running softmax. A position that a query may not see gets weight 0, which leaves
// every sum as it was, so a query's result does not depend on the queries beside it.

#define TASK_QUERIES 96

// A run of the queries that share one sequence and one KV head. Query i belongs to token
// i / group and to query head i % group of that KV head.
typedef struct {
    int32_t sequence, head, first, count;
} query_run;

typedef struct {
    const attention_args *args;
    const query_run *runs;
    int64_t count;
} attention_job;

// The positions that a query may see.
typedef struct {
    int64_t oldest, newest;
} sight;

INLINE sight sight_of(const attention_args *a, int64_t row) {
    const int64_t position = a->positions[row];
    const int64_t reach = !a->window ? position : a->chunked ? position % a->window : a->window - 1;
    const int64_t oldest = MAX(a->first_position, position - reach);
    return (sight){MIN(oldest, position), a->horizons ? a->horizons[row] : position};
}

// The positions that any query of the run may see.
INLINE sight sight_of_run(const attention_args *a, query_run run) {
    const int32_t row = a->row_starts[run.sequence], group = a->query_heads / a->pages.heads;
    return (sight){sight_of(a, row + run.first / group).oldest,
                   sight_of(a, row + (run.first + run.count - 1) / group).newest};
}

INLINE void locate_run(span *s, fetch_list *list, const attention_args *a, query_run run, sight all,
                       int64_t start) {
    const int32_t *blocks = a->block_table + a->table_starts[run.sequence];
    locate_span(s, list, a, blocks, run.head, start / SPAN * SPAN, all.oldest, all.newest);
}

// A hidden value is multiplied by 0, so one that is not finite would spoil the tokens before it,
// and their cached blocks. A score can be hidden, so the value's scores take the fault. Returns
// the faulty positions, among those outside the `common` sight of the queries.
static uint64_t move_faults_to_scores(float *scores, int64_t rows, const attention_args *a,
                                      const span *s, sight common, float *value) {
    uint64_t faulty = 0;
    if (common.oldest <= s->first && common.newest >= s->stop - 1) return faulty;
    for (int at = s->first; at < s->stop; at++) {
        if (at >= common.oldest && at <= common.newest) continue;
        read_row(value, &a->pages, value_at(&a->pages, s, at));
        if (all_finite(value, a->value_width)) continue;
        faulty |= 1ull << at;
        for (int64_t q = 0; q < rows; q++) scores[q * SPAN + at] = NAN;
    }
    return faulty;
}

// Turns one query's scores into weights, and rescales what it has summed so far to match.
// The query sees the span's positions first..last. Each lane of `total` has its own positions'.
INLINE void update_softmax(float *scores, int first, int last, float *peak, vec *total,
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
    if (any_lane_above(best, *peak)) {
        const float new_peak = largest_lane(best);
        const vec decay = exponential(splat(*peak - new_peak));
        for (int64_t i = 0; i < dim; i += LANES) store(sums + i, load(sums + i) * decay);
        *total *= decay, *peak = new_peak;
    }
    const vec peaks = splat(*peak);
    vec added = *total;
    for (int i = 0; i < SPAN; i += LANES) {
        const vec weight = exponential(load(scores + i) - peaks);
        store(scores + i, weight);
        added += weight;
    }
    *total = added;
}

// A fault fills the head with NaN, whether it came through a score or through a value.
INLINE void finish_softmax(float *out, const float *sums, vec totals, int64_t dim) {
    const float total = all_finite(sums, dim) ? sum_of_lanes(totals) : NAN;
    for (int64_t i = 0; i < dim; i++) out[i] = sums[i] / total;
}

static void attention_task(const void *context, int64_t task) {
    const attention_job *job = context;
    const attention_args *a = job->args;
    const query_run run = job->runs[task];
    const int64_t dim = a->pages.width, value_dim = a->value_width;
    const int32_t group = a->query_heads / a->pages.heads;
    const float scale = a->scale;

    strided_rows queries = {.stride = ROUND_UP(dim, LANES)};
    strided_rows sums = {.stride = ROUND_UP(value_dim, SPAN)};
    const int64_t floats = run.count * (SPAN + sums.stride + queries.stride) + queries.stride;
    strip *gathered = thread_scratch(sizeof(strip) + floats * sizeof(float) +
                                     fetch_list_capacity(&a->pages) * sizeof(char *));
    float *scores = (float *)(gathered + 1);
    sums.data = scores + run.count * SPAN, queries.data = row_of(sums, run.count);
    float *spare_row = row_of(queries, run.count);
    fetch_list ahead = {.lines = (const char **)(scores + floats)};
    memset(sums.data, 0, run.count * sums.stride * sizeof(float));

    float peaks[TASK_QUERIES], *outs[TASK_QUERIES];
    vec totals[TASK_QUERIES];
    sight sights[TASK_QUERIES];
    for (int q = 0; q < run.count; q++) {
        int64_t row = a->row_starts[run.sequence] + (run.first + q) / group;
        int64_t head = run.head * group + (run.first + q) % group;
        const float *query = row_of(a->queries, row) + head * dim;
        outs[q] = a->out + (row * a->query_heads + head) * value_dim;
        sights[q] = sight_of(a, row), peaks[q] = -1e30f, totals[q] = splat(0);
        if (a->sinks) peaks[q] = MAX(peaks[q], a->sinks[head]), totals[q][0] = 1;
        for (int64_t i = 0; i < dim; i++) row_of(queries, q)[i] = query[i] * scale;
    }

    const sight all = sight_of_run(a, run);
    const bool few = are_few(run.count, a);
    span spans[2];
    locate_run(&spans[0], &ahead, a, run, all, all.oldest);
    for (int64_t start = all.oldest / SPAN * SPAN, i = 0; start <= all.newest; start += SPAN, i++) {
        span *s = &spans[i % 2], *next = &spans[1 - i % 2];
        if (start + SPAN <= all.newest) locate_run(next, &ahead, a, run, all, start + SPAN);
        else { // this thread is likely to take the next task too
            const query_run following = job->runs[MIN(task + 1, job->count - 1)];
            const sight theirs = sight_of_run(a, following);
            locate_run(next, &ahead, a, following, theirs, theirs.oldest);
        }

        if (few) score_few(scores, queries, run.count, &a->pages, s, &ahead);
        else score_span(scores, queries, run.count, &a->pages, s, &ahead, *gathered);
        for (int64_t at = 0; a->score_cap && at < run.count * SPAN; at += LANES)
            store(scores + at, softly_capped(load(scores + at), a->score_cap));
        const sight common = {sights[run.count - 1].oldest - start, sights[0].newest - start};
        const uint64_t faulty = move_faults_to_scores(scores, run.count, a, s, common, spare_row);
        for (int q = 0; q < run.count; q++)
            update_softmax(scores + q * SPAN, sights[q].oldest - start, sights[q].newest - start,
                           &peaks[q], &totals[q], row_of(sums, q), value_dim);
        if (few && !faulty)
            add_few_values(sums, scores, run.count, value_dim, &a->pages, s, &ahead);
        else
            add_values(sums, scores, run.count, value_dim, &a->pages, s, &ahead, faulty, *gathered);
        while (ahead.fetched < ahead.count) prefetch_line(*take_lines(&ahead, 1));
    }

    for (int q = 0; q < run.count; q++)
        finish_softmax(outs[q], row_of(sums, q), totals[q], value_dim);
}

static void attention(const void *args) {
    const attention_args *a = args;
    const int64_t heads = a->pages.heads, group = a->query_heads / heads;
    // Longer runs share more of the gathering; shorter ones keep every thread busy.
    int64_t all_queries = a->row_starts[a->sequences] * a->query_heads;
    int64_t longest = MIN(TASK_QUERIES, CEIL_DIV(all_queries, team_size()));

    query_run batch[512];
    attention_job job = {a, batch, 0};
    for (int64_t head = 0; head < heads; head++)
        for (int64_t sequence = 0; sequence < a->sequences; sequence++) {
            int64_t queries = (a->row_starts[sequence + 1] - a->row_starts[sequence]) * group;
            for (int64_t first = 0; first < queries; first += longest) {
                int64_t count = MIN(longest, queries - first);
                batch[job.count++] = (query_run){sequence, head, first, count};
                if (job.count < (int64_t)(sizeof batch / sizeof *batch)) continue;
                parallel_for(job.count, attention_task, &job);
                job.count = 0;
            }
        }
    parallel_for(job.count, attention_task, &job);
}
