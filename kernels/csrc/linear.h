// Ops on packed weights.

// A block of the input this large stays in the second-level cache while weights stream past it.
#define BLOCK_ROWS 48
#define BLOCK_DEPTH 1536
#define GROUP_OUTPUTS (PANEL_GROUP * PANEL)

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
    return format_of(weight) == BFLOAT16_DOT ? CEIL_DIV(weight->inputs, 2) : weight->inputs;
}

static void stage_input(float *target, const float *x, const packed_weight *weight) {
    target[input_words(weight) - 1] = 0; // an odd input's partner
    if (format_of(weight) == BFLOAT16_DOT) narrow_row(target, x, weight->inputs, BFLOAT16);
    else narrow_row(target, x, weight->inputs, FLOAT32);
}

// Up to BLOCK_ROWS rows times one group of panels. Prefetches the group that comes `next`.
static void multiply_group(strided_rows out, strided_rows x, int64_t rows,
                           const packed_weight *weight, int64_t group, int64_t next) {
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
    for (int64_t r = 0; weight->scales && r < rows; r++)
        for (int i = 0; i < GROUP_OUTPUTS; i++)
            row_of(out, r)[i] *= weight->scales[group * GROUP_OUTPUTS + i];
}

typedef struct {
    const linear_args *args;
    strided_rows x; // staged, if the format needs it
} linear_job;

static void linear_stage_task(const void *context, int64_t row) {
    const linear_job *job = context;
    stage_input(row_of(job->x, row), row_of(job->args->x, row), &job->args->weight);
}

static void linear_task(const void *context, int64_t task) {
    const linear_job *job = context;
    const linear_args *a = job->args;
    const int64_t groups = a->weight.panels / PANEL_GROUP, group = task % groups;
    const int64_t row = task / groups * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, a->rows - row);
    const strided_rows out = {a->out + (row * groups + group) * GROUP_OUTPUTS,
                              groups * GROUP_OUTPUTS};
    multiply_group(out, (strided_rows){row_of(job->x, row), job->x.stride}, rows, &a->weight,
                   group, group + 1);
    for (int64_t r = 0; a->bias && r < rows; r++)
        for (int i = 0; i < GROUP_OUTPUTS; i++)
            row_of(out, r)[i] += a->bias[group * GROUP_OUTPUTS + i];
}

static void linear(const void *args) {
    const linear_args *a = args;
    linear_job job = {a, a->x};
    if (format_of(&a->weight) == BFLOAT16_DOT) {
        job.x.stride = input_words(&a->weight);
        job.x.data = thread_scratch(a->rows * job.x.stride * sizeof(float));
        parallel_for(a->rows, linear_stage_task, &job);
    }
    parallel_for(CEIL_DIV(a->rows, BLOCK_ROWS) * a->weight.panels / PANEL_GROUP, linear_task, &job);
}

// An embedding is a row of a packed weight, so tied embeddings are stored once.
static void embed_task(const void *args, int64_t row) {
    const embed_args *a = args;
    const dtype type = a->table.dtype;
    int64_t id = a->ids[row] - a->first, width = a->table.inputs, column = id % PANEL;
    if (id < 0 || id >= a->count) {
        memset(a->out + row * width, 0, width * sizeof(float));
        return;
    }
    const float scale = (float)a->scale * (a->table.scales ? a->table.scales[id] : 1);
    const char *panel = (const char *)a->table.data + id / PANEL * panel_bytes_of(&a->table);
    for (int64_t first = 0; first < width; first += LANES) {
        float stored[LANES] = {0};
        for (int64_t i = first; i < MIN(first + LANES, width); i++) {
            int64_t at =
                type == BFLOAT16 ? (i / 2 * PANEL + column) * 2 + i % 2 : i * PANEL + column;
            if (type == FLOAT32) memcpy(stored + i - first, panel + at * 4, 4);
            else if (type == INT8) ((char *)stored)[i - first] = panel[at];
            else memcpy((char *)stored + (i - first) * 2, panel + at * 2, 2);
        }
        store_some(a->out + row * width + first, width - first, widen(stored, type) * scale);
    }
}

static void embed(const void *args) {
    parallel_for(((const embed_args *)args)->rows, embed_task, args);
}
