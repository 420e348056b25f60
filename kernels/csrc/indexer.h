// Scores a row's entries, and picks the best. Threads divide the entries, and then the rows.

#define SCORED_TASK_ENTRIES (16 * SPAN)
#define ROWS_SCORED_AT_ONCE 32

typedef struct {
    const select_entries_args *args;
    int64_t first_row, pieces; // of each row
    uint32_t *ranks;           // [rows][pieces * SCORED_TASK_ENTRIES]
} indexer_job;

// Integers in the order of the scores, with NaN as the lowest.
INLINE uvec ranks_of(vec scores) {
    const uvec bits = (uvec)larger(splat(-INFINITY), scores + 0);
    return bits ^ ((uvec)((ivec)bits >> 31) | 0x80000000);
}

static void score_entries_task(const void *context, int64_t task) {
    const indexer_job *job = context;
    const select_entries_args *a = job->args;
    const kv_pages *pages = &a->keys.cache.pages;
    const int64_t row = job->first_row + task / job->pieces;
    const entry_list list = entries_of(&a->keys, &a->step, row);
    const int64_t first = task % job->pieces * SCORED_TASK_ENTRIES;
    const int64_t stop = MIN(first + SCORED_TASK_ENTRIES, list.count);
    if (list.count <= a->top_k || first >= stop) return;

    strip *gathered = thread_scratch(sizeof(strip) + a->heads * SPAN * sizeof(float) +
                                     fetch_list_capacity(pages) * sizeof(char *));
    float *scores = (float *)(gathered + 1);
    fetch_list ahead = {.lines = (const char **)(scores + a->heads * SPAN)};
    const strided_rows queries = {row_of(a->queries, row), pages->width};
    const float *weights = row_of(a->weights, row);
    uint32_t *ranks = job->ranks + task * SCORED_TASK_ENTRIES;

    span spans[2];
    locate_entries(&spans[0], &ahead, &list, first, 0);
    for (int64_t start = first, i = 0; start < stop; start += SPAN, i++) {
        if (start + SPAN < list.count)
            locate_entries(&spans[1 - i % 2], &ahead, &list, start + SPAN, 0);
        score_span(scores, queries, a->heads, pages, &spans[i % 2], &ahead, *gathered);
        vec sums[SPAN / LANES] = {0};
        for (int64_t head = 0; head < a->heads; head++)
            UNROLL for (int v = 0; v < SPAN / LANES; v++) {
                const vec positive = larger(load(scores + head * SPAN + v * LANES), splat(0));
                sums[v] = multiply_add(splat(weights[head]), positive, sums[v]);
            }
        UNROLL for (int v = 0; v < SPAN / LANES; v++)
            store(ranks + start - first + v * LANES, (vec)ranks_of(sums[v]));
    }
}

// The `*wanted`-th highest rank, a byte at a time. Leaves how many that tie with it are wanted.
static uint32_t lowest_winner(const uint32_t *ranks, int64_t count, int64_t *wanted) {
    uint32_t found = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t tally[256] = {0}, digit = 255;
        for (int64_t i = 0; i < count; i++)
            if ((ranks[i] & known) == found) tally[ranks[i] >> shift & 255]++;
        for (; tally[digit] < *wanted; digit--) *wanted -= tally[digit];
        found |= (uint32_t)digit << shift, known |= 255u << shift;
    }
    return found;
}

static void pick_entries_task(const void *context, int64_t task) {
    const indexer_job *job = context;
    const select_entries_args *a = job->args;
    const entry_list list = entries_of(&a->keys, &a->step, job->first_row + task);
    int32_t *out = a->out + (job->first_row + task) * a->top_k;
    if (list.count <= a->top_k) {
        for (int64_t i = 0; i < a->top_k; i++) out[i] = i < list.count ? list.first + i : -1;
        return;
    }
    const uint32_t *ranks = job->ranks + task * job->pieces * SCORED_TASK_ENTRIES;
    int64_t ties = a->top_k;
    const uint32_t lowest = lowest_winner(ranks, list.count, &ties);
    for (int64_t i = 0; i < list.count; i++)
        if (ranks[i] > lowest || (ranks[i] == lowest && ties-- > 0)) *out++ = list.first + i;
}

static void select_entries(const void *args) {
    const select_entries_args *a = args;
    const int64_t rows = real_rows(&a->step);
    if (rows <= 0) return;
    int64_t longest = 1;
    for (int64_t row = 0; row < rows; row++)
        longest = MAX(longest, entries_of(&a->keys, &a->step, row).count);
    indexer_job job = {a, 0, CEIL_DIV(longest, SCORED_TASK_ENTRIES), NULL};
    const int64_t at_once = MIN(rows, ROWS_SCORED_AT_ONCE);
    job.ranks = malloc(at_once * job.pieces * SCORED_TASK_ENTRIES * sizeof(uint32_t));
    if (!job.ranks) abort();
    for (; job.first_row < rows; job.first_row += at_once) {
        const int64_t count = MIN(at_once, rows - job.first_row);
        parallel_for(count * job.pieces, score_entries_task, &job);
        parallel_for(count, pick_entries_task, &job);
    }
    free(job.ranks);
}
