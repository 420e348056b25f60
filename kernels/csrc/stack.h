// Multiplies each (row, choice) pair by one of a stack of matrices: its expert's, or its head's.
//
// The pairs are sorted by matrix, so those that share one share a pass over its weights.

// Neighbours in the sorted order that share a matrix.
typedef struct {
    int32_t matrix, start, count;
} pair_block;

typedef struct {
    const stack_linear_args *args;
    strided_rows sorted_x;
    int32_t *places; // each pair's place in the sorted order, or -1 if it is skipped
    int32_t *pairs;  // the pair at each place
    pair_block *blocks;
    int64_t block_count;
} stack_job;

INLINE int64_t matrix_of(const stack_linear_args *a, int64_t row, int64_t choice) {
    int64_t matrix = (a->ids ? a->ids[row * a->ids_stride + choice] : choice) - a->first;
    return matrix < a->count ? MAX(matrix, -1) : -1;
}

// A counting sort. Returns the number of blocks.
static int64_t sort_pairs(const stack_job *job, int32_t *cursors) {
    const stack_linear_args *a = job->args;
    memset(cursors, 0, a->count * sizeof *cursors);
    for (int64_t row = 0; row < a->rows; row++)
        for (int64_t choice = 0, matrix; choice < a->choices; choice++)
            if ((matrix = matrix_of(a, row, choice)) >= 0) cursors[matrix]++;

    int64_t blocks = 0;
    for (int32_t matrix = 0, start = 0; matrix < a->count; matrix++) {
        const int32_t stop = start + cursors[matrix];
        cursors[matrix] = start;
        for (; start < stop; start += job->blocks[blocks++].count) {
            int32_t count = CEIL_DIV(stop - start, CEIL_DIV(stop - start, BLOCK_ROWS));
            job->blocks[blocks] = (pair_block){matrix, start, count};
        }
    }

    for (int64_t row = 0, pair = 0; row < a->rows; row++)
        for (int64_t choice = 0; choice < a->choices; choice++, pair++) {
            int64_t matrix = matrix_of(a, row, choice);
            job->places[pair] = matrix < 0 ? -1 : cursors[matrix]++;
            if (matrix >= 0) job->pairs[job->places[pair]] = pair;
        }
    return blocks;
}

static void stack_stage_task(const void *context, int64_t row) {
    const stack_job *job = context;
    const stack_linear_args *a = job->args;
    for (int64_t choice = 0, pair = row * a->choices; choice < a->choices; choice++, pair++) {
        const int32_t place = job->places[pair];
        const float *x = row_of(a->x, row) + choice * a->choice_stride;
        if (place < 0) memset(a->out + pair * a->outputs, 0, a->outputs * sizeof(float));
        else stage_input(row_of(job->sorted_x, place), x, &a->weight, matrix_of(a, row, choice));
    }
}

static void stack_task(const void *context, int64_t task) {
    const stack_job *job = context;
    const stack_linear_args *a = job->args;
    const int64_t groups = a->weight.panels / PANEL_GROUP, group = task % groups;
    const int64_t column = group * GROUP_OUTPUTS, columns = a->outputs - column;
    const pair_block block = job->blocks[task / groups];
    const int64_t next = MIN(task + 1, job->block_count * groups - 1);

    _Alignas(64) float products[BLOCK_ROWS][GROUP_OUTPUTS];
    multiply_group((strided_rows){products[0], GROUP_OUTPUTS},
                   (strided_rows){row_of(job->sorted_x, block.start), job->sorted_x.stride},
                   block.count, &a->weight, block.matrix * groups + group,
                   job->blocks[next / groups].matrix * groups + next % groups);
    const float *bias = a->bias ? a->bias + block.matrix * a->outputs + column : NULL;
    for (int r = 0; r < block.count; r++) {
        float *out = a->out + job->pairs[block.start + r] * a->outputs + column;
        for (int i = 0; i < MIN(GROUP_OUTPUTS, columns); i += LANES) {
            vec sums = load(products[r] + i);
            if (bias) sums += load_some(bias + i, columns - i, 0);
            store_some(out + i, columns - i, sums);
        }
    }
}

static void stack_linear(const void *args) {
    const stack_linear_args *a = args;
    const int64_t pairs = a->rows * a->choices, words = input_words(&a->weight);
    if (!pairs) return;
    float *scratch = thread_scratch((pairs * (words + 2) + a->count) * sizeof(float) +
                                    pairs * sizeof(pair_block));
    int32_t *places = (int32_t *)(scratch + pairs * words), *cursors = places + 2 * pairs;
    stack_job job = {a, {scratch, words}, places, places + pairs,
                     (pair_block *)(cursors + a->count), 0};
    job.block_count = sort_pairs(&job, cursors);
    parallel_for(a->rows, stack_stage_task, &job);
    parallel_for(job.block_count * a->weight.panels / PANEL_GROUP, stack_task, &job);
}
