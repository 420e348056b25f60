// Ops on packed weights.

// A block of the input this large stays in the second-level cache while weights stream past it.
#define BLOCK_ROWS 48
#define BLOCK_DEPTH 1536

INLINE int64_t panel_bytes_of(const packed_weight *weight) {
    return ROUND_UP(weight->inputs, 2) * PANEL * size_of(weight->dtype);
}

typedef struct {
    const linear_args *args;
    product whole;
    int format;
    int64_t row_blocks, groups;
} linear_job;

static void linear_task(const void *context, int64_t task) {
    const linear_job *job = context;
    const product *whole = &job->whole;
    int64_t row_block = task / job->groups, panel = task % job->groups * PANEL_GROUP;
    int64_t row = row_block * BLOCK_ROWS;
    int64_t inputs_per_step = job->format == BFLOAT16 ? 2 : 1;

    product part = *whole;
    part.rows = MIN(BLOCK_ROWS, whole->rows - row);
    part.panels = PANEL_GROUP;
    part.out += row * part.out_stride + panel * PANEL;
    // With few rows the whole input stays cached, and each panel is best read straight through.
    const int64_t depth = BLOCK_ROWS / part.rows * BLOCK_DEPTH;
    for (int64_t input = 0; input < whole->depth; input += depth) {
        part.x = whole->x + row * whole->x_stride + input;
        part.weight = whole->weight + panel * whole->panel_bytes +
                      input / inputs_per_step * whole->step_bytes;
        part.depth = MIN(depth, whole->depth - input);
        part.resume = input > 0;
        multiply(&part, job->format);
    }

    const float *bias = job->args->bias;
    for (int64_t r = 0; bias && r < part.rows; r++)
        for (int i = 0; i < PANEL_GROUP * PANEL; i++)
            part.out[r * part.out_stride + i] += bias[panel * PANEL + i];
}

#ifdef VEC_DOT_BF16
static void pair_inputs_task(const void *context, int64_t row) {
    const linear_job *job = context;
    const linear_args *a = job->args;
    half_bits *pairs = (half_bits *)(job->whole.x + row * job->whole.x_stride);
    pairs[job->whole.depth * 2 - 1] = 0;
    narrow_row(pairs, a->x + row * a->x_stride, a->weight.inputs, BFLOAT16);
}
#endif

static void linear(const void *args) {
    const linear_args *a = args;
    const packed_weight *weight = &a->weight;
    linear_job job = {
        .args = a,
        .whole = {.x = a->x, .x_stride = a->x_stride, .rows = a->rows, .depth = weight->inputs,
                  .weight = weight->data, .panel_bytes = panel_bytes_of(weight),
                  .step_bytes = PANEL * (weight->dtype == FLOAT16 ? 2 : 4),
                  .ahead_bytes = panel_bytes_of(weight),
                  .out = a->out, .out_stride = weight->panels * PANEL},
        .format = weight->dtype,
        .row_blocks = CEIL_DIV(a->rows, BLOCK_ROWS),
        .groups = weight->panels / PANEL_GROUP,
    };
#ifdef VEC_DOT_BF16
    if (weight->dtype == BFLOAT16) {
        job.format = BFLOAT16_DOT;
        job.whole.depth = job.whole.x_stride = CEIL_DIV(weight->inputs, 2);
        job.whole.x = thread_scratch(a->rows * job.whole.depth * sizeof(float));
        parallel_for(a->rows, pair_inputs_task, &job);
    }
#endif
    parallel_for(job.row_blocks * job.groups, linear_task, &job);
}

// An embedding is a row of a packed weight, so tied embeddings are stored once.
static void embed_task(const void *args, int64_t row) {
    const embed_args *a = args;
    dtype type = a->table.dtype;
    int64_t id = a->ids[row] - a->first, width = a->table.inputs, column = id % PANEL;
    if (id < 0 || id >= a->count) {
        memset(a->out + row * width, 0, width * sizeof(float));
        return;
    }
    const char *panel = (const char *)a->table.data + id / PANEL * panel_bytes_of(&a->table);
    for (int64_t first = 0; first < width; first += LANES) {
        float stored[LANES] = {0};
        for (int64_t i = first; i < MIN(first + LANES, width); i++) {
            int64_t at =
                type == BFLOAT16 ? (i / 2 * PANEL + column) * 2 + i % 2 : i * PANEL + column;
            if (type == FLOAT32) memcpy(stored + i - first, panel + at * 4, 4);
            else memcpy((char *)stored + (i - first) * 2, panel + at * 2, 2);
        }
        store_some(a->out + row * width + first, width - first, widen(stored, type));
    }
}

static void embed(const void *args) {
    parallel_for(((const embed_args *)args)->rows, embed_task, args);
}
