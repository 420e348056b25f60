// Ops on packed weights.

#define BLOCK_DEPTH 1536
// For squeezed weights.
#define TALLEST_BLOCK 264
// Steps of a squeezed weight that are expanded at a time, for one tile of rows and for more.
#define FEWEST_STEPS 32
#define MOST_STEPS 288

INLINE int64_t panel_bytes_of(const packed_weight *weight) {
    return ROUND_UP(weight->inputs, 2) * PANEL * size_of(weight->dtype);
}

INLINE int format_of(const packed_weight *weight) {
#ifdef VEC_DOT_BF16
    if (weight->dtype == BFLOAT16) return BFLOAT16_DOT;
#endif
    return weight->dtype;
}

// The four-byte words in a row of inputs, as the weight's format takes them.
INLINE int64_t input_words(const packed_weight *weight) {
    if (weight->codes.encoding) return staged_words(&weight->codes);
    return format_of(weight) == BFLOAT16_DOT ? CEIL_DIV(weight->inputs, 2) : weight->inputs;
}

static void stage_input(float *target, const float *x, const packed_weight *weight,
                        int64_t matrix) {
    if (weight->codes.encoding) return stage_for_codes(target, x, weight, matrix);
    target[input_words(weight) - 1] = 0; // an odd input's partner
    if (format_of(weight) == BFLOAT16_DOT) narrow_row(target, x, weight->inputs, BFLOAT16);
    else narrow_row(target, x, weight->inputs, FLOAT32);
}

// Expands a few steps at a time, which stay cached, and prefetches the memory that follows them.
// With one tile of rows the two phases are as long as each other, so both must keep memory busy.
static void multiply_squeezed(strided_rows out, strided_rows x, int64_t rows,
                              const packed_weight *weight, int64_t group) {
    _Alignas(64) float expanded[MOST_STEPS * STEP_WORDS];
    const int format = format_of(weight);
    const int64_t words = input_words(weight), words_per_step = format == BFLOAT16 ? 2 : 1;
    const int64_t steps = squeezed_steps(weight), tiles = CEIL_DIV(rows, TILE_ROWS);
    const int64_t most = MIN(tiles * FEWEST_STEPS, MOST_STEPS);
    const int64_t lead = tiles == 1 ? FEWEST_STEPS * STORED_STEP_BYTES : 0;
    product part = {.x_stride = x.stride, .rows = rows, .panels = PANEL_GROUP,
                    .weight = (const char *)expanded, .panel_bytes = PANEL * 4,
                    .step_bytes = STEP_WORDS * 4, .out = out.data, .out_stride = out.stride};
    const misfit *next = first_misfit(weight, group);
    for (int64_t step = 0, count; step < steps; step += count) {
        count = MIN(most, steps - step);
        next = expand(expanded, weight, group, step, count, next, tiles == 1);
        part.x = x.data + step * words_per_step;
        part.following = squeezed_step(weight, group, step + count) + lead;
        part.depth = MIN(count * words_per_step, words - step * words_per_step);
        part.resume = step > 0;
        multiply(&part, format);
    }
}

// A block of rows times one group of panels. Prefetches the group that comes `next`.
static void multiply_group(strided_rows out, strided_rows x, int64_t rows,
                           const packed_weight *weight, int64_t group, int64_t next) {
    if (weight->misfits) return multiply_squeezed(out, x, rows, weight, group);
    if (weight->codes.encoding) return multiply_codes(out, x, rows, weight, group);
    const int format = format_of(weight);
    const int64_t words = input_words(weight), words_per_step = format == BFLOAT16 ? 2 : 1;
    product part = {.x_stride = x.stride, .rows = rows, .panels = PANEL_GROUP,
                    .panel_bytes = panel_bytes_of(weight),
                    .step_bytes = PANEL * lane_bytes(format),
                    .out = out.data, .out_stride = out.stride};
    const char *panels = (const char *)weight->data + group * PANEL_GROUP * part.panel_bytes;
    // With few rows the whole input stays cached, and each panel is best read straight through.
    const int64_t depth = BLOCK_ROWS / rows * BLOCK_DEPTH;
    for (int64_t word = 0; word < words; word += depth) {
        part.x = x.data + word;
        part.weight = panels + word / words_per_step * part.step_bytes;
        part.following = part.weight + (next - group) * PANEL_GROUP * part.panel_bytes;
        part.depth = MIN(depth, words - word);
        part.resume = word > 0;
        multiply(&part, format);
    }
}

typedef struct {
    const linear_args *args;
    strided_rows x; // staged, if the format needs it
    int64_t block_rows;
} linear_job;

static void linear_stage_task(const void *context, int64_t row) {
    const linear_job *job = context;
    stage_input(row_of(job->x, row), row_of(job->args->x, row), &job->args->weight, 0);
}

static void linear_task(const void *context, int64_t task) {
    const linear_job *job = context;
    const linear_args *a = job->args;
    const int64_t groups = a->weight.panels / PANEL_GROUP, group = task % groups;
    const int64_t row = task / groups * job->block_rows, rows = MIN(job->block_rows, a->rows - row);
    const strided_rows out = {a->out + (row * groups + group) * GROUP_OUTPUTS,
                              groups * GROUP_OUTPUTS};
    multiply_group(out, (strided_rows){row_of(job->x, row), job->x.stride}, rows, &a->weight,
                   group, group + 1);
    for (int64_t r = 0; a->bias && r < rows; r++)
        for (int i = 0; i < MIN(GROUP_OUTPUTS, a->outputs - group * GROUP_OUTPUTS); i++)
            row_of(out, r)[i] += a->bias[group * GROUP_OUTPUTS + i];
}

// Each block expands a squeezed or quantised weight anew, so those are as tall as leaves every
// thread work.
static int64_t block_rows_for(const linear_args *a) {
    int64_t blocks = CEIL_DIV(a->rows, BLOCK_ROWS);
    if ((a->weight.misfits || a->weight.codes.encoding) && blocks > 1) {
        const int64_t tallest = a->weight.misfits ? TALLEST_BLOCK : QUANTISED_ROWS;
        const int64_t wanted = CEIL_DIV(8 * team_size(), a->weight.panels / PANEL_GROUP);
        blocks = MIN(blocks, MAX(wanted, CEIL_DIV(a->rows, tallest)));
    }
    return ROUND_UP(CEIL_DIV(a->rows, blocks), TILE_ROWS);
}

static void linear(const void *args) {
    const linear_args *a = args;
    if (!a->rows) return;
    linear_job job = {a, a->x, block_rows_for(a)};
    if (a->weight.codes.encoding || format_of(&a->weight) == BFLOAT16_DOT) {
        job.x.stride = input_words(&a->weight);
        job.x.data = thread_scratch(a->rows * job.x.stride * sizeof(float));
        parallel_for(a->rows, linear_stage_task, &job);
    }
    const int64_t blocks = CEIL_DIV(a->rows, job.block_rows);
    parallel_for(blocks * a->weight.panels / PANEL_GROUP, linear_task, &job);
}

// Up to LANES of one output's weights, from input `first` on, as their dtype stores them.
INLINE void read_plain(float *stored, const packed_weight *table, int64_t id, int64_t first) {
    const char *panel = (const char *)table->data + id / PANEL * panel_bytes_of(table);
    const int64_t size = size_of(table->dtype), column = id % PANEL;
    for (int64_t i = first; i < MIN(first + LANES, table->inputs); i++) {
        const int64_t at =
            table->dtype == BFLOAT16 ? (i / 2 * PANEL + column) * 2 + i % 2 : i * PANEL + column;
        if (size == 4) memcpy(stored + i - first, panel + at * 4, 4);
        else memcpy((char *)stored + (i - first) * 2, panel + at * 2, 2);
    }
}

INLINE const misfit *read_squeezed(float *stored, const packed_weight *table, int64_t id,
                                   int64_t first, const misfit *next) {
    float steps[LANES / 2][STEP_WORDS];
    const int64_t count = CEIL_DIV(MIN(LANES, table->inputs - first), 2);
    next = expand((float *)steps, table, id / GROUP_OUTPUTS, first / 2, count, next, false);
    for (int i = 0; i < count; i++) memcpy(stored + i, &steps[i][id % GROUP_OUTPUTS], 4);
    return next;
}

// An embedding is a row of a packed weight, so tied embeddings are stored once.
static void embed_task(const void *args, int64_t row) {
    const embed_args *a = args;
    const packed_weight *table = &a->table;
    const int64_t id = a->ids[row] - a->first, width = table->inputs;
    if (id < 0 || id >= a->count) {
        memset(a->out + row * width, 0, width * sizeof(float));
        return;
    }
    const float scale = a->scale;
    if (table->codes.encoding) return dequantise_row(a->out + row * width, table, id, scale);
    const misfit *next = table->misfits ? first_misfit(table, id / GROUP_OUTPUTS) : NULL;
    for (int64_t first = 0; first < width; first += LANES) {
        float stored[LANES] = {0};
        if (next) next = read_squeezed(stored, table, id, first, next);
        else read_plain(stored, table, id, first);
        const vec values = widen(stored, table->dtype) * scale;
        store_some(a->out + row * width + first, width - first, values);
    }
}

static void embed(const void *args) {
    parallel_for(((const embed_args *)args)->rows, embed_task, args);
}
