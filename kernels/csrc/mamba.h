// The Mamba-2 scan and norm. A task takes one head of one sequence through all its rows, with the
// same arithmetic for each, so N rows at once equal N steps.

// Where the B of the head's group begins in a row of the convolution's output.
INLINE int64_t b_column_of(const recurrent_step *step, int64_t head) {
    return step->heads * step->head_dim + head / (step->heads / step->groups) * step->state_size;
}

// One row's update of one head's state, [state_size][head_dim]. `to` may equal `from`.
typedef struct {
    const float *from, *ahead, *x, *b, *c;
    float *to, *y;
    int64_t state_size, head_dim;
    float step, decay;
} recurrence;

// No sum crosses lanes.
INLINE void advance_strip(const recurrence *r, int64_t column, int vectors, int64_t lanes) {
    const int64_t head_dim = r->head_dim, state_size = r->state_size;
    const float *from = r->from + column, *ahead = r->ahead + column, *b = r->b, *c = r->c;
    float *to = r->to + column;
    const vec decay = splat(r->decay);
    vec inputs[STRIP_VECTORS], sums[STRIP_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
        inputs[v] = load_some(r->x + column + v * LANES, lanes, 0) * r->step, sums[v] = splat(0);

    for (int64_t n = 0; n < state_size; n++, from += head_dim, to += head_dim, ahead += head_dim) {
        const vec b_n = splat(b[n]), c_n = splat(c[n]);
        UNROLL for (int v = 0; v < vectors; v++) {
            if (r->ahead && v * LANES % 16 == 0) prefetch_line(ahead + v * LANES);
            vec state = multiply_add(b_n, inputs[v], load_some(from + v * LANES, lanes, 0) * decay);
            store_some(to + v * LANES, lanes, state);
            sums[v] = multiply_add(c_n, state, sums[v]);
        }
    }
    UNROLL for (int v = 0; v < vectors; v++) store_some(r->y + column + v * LANES, lanes, sums[v]);
}

// Adds the skip connection and gates the sum, in place. Returns its sum of squares.
INLINE float gate_head(float *y, const float *x, const float *gate, float skip, int64_t count) {
    vec squares = splat(0);
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec sum = multiply_add(load_some(x + i, left, 0), splat(skip), load_some(y + i, left, 0));
        vec gated = sum * silu(load_some(gate + i, left, 0));
        store_some(y + i, left, gated);
        squares = multiply_add(gated, gated, squares);
    }
    return sum_of_lanes(squares);
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE float step_size(float dt, float least, float most) {
    const float size = softplus(dt);
    return size < least ? least : size > most ? most : size; // keeps NaN
}

typedef struct {
    const scan_args *args;
    start_states starts;
} scan_job;

static void scan_task(const void *context, int64_t task) {
    const scan_job *job = context;
    const scan_args *a = job->args;
    const recurrent_step *step = &a->step;
    const int64_t heads = step->heads, dim = step->head_dim, size = step->state_size;
    const int64_t sequence = task / heads, head = task % heads;
    const int64_t b_column = b_column_of(step, head);

    float *working = thread_scratch(size * dim * sizeof(float)); // for rows that have no target
    recurrence r = {.from = start_of(&job->starts, step, sequence, head, 0),
                    .state_size = size, .head_dim = dim};
    if (!r.from) r.from = memset(working, 0, size * dim * sizeof(float));

    for (int64_t row = step->row_starts[sequence]; row < step->row_starts[sequence + 1]; row++) {
        if (row + 1 == step->row_starts[sequence + 1])
            r.ahead = start_after(&job->starts, step, task);
        r.to = step->targets[row] < 0 ? working : state_at(&a->ssm, step->targets[row], head, 0);
        r.x = row_of(a->xbc, row) + head * dim;
        r.b = row_of(a->xbc, row) + b_column, r.c = r.b + step->groups * size;
        r.y = a->out + (row * heads + head) * dim;
        r.step = step_size(row_of(a->dt, row)[head] + a->dt_bias[head], a->dt_min, a->dt_max);
        r.decay = expf(r.step * a->a[head]);
        FOR_EACH_STRIP(advance_strip, &r, dim);
        r.from = r.to;
        a->squares[row * heads + head] =
            gate_head(r.y, r.x, row_of(a->gate, row) + head * dim, a->d[head], dim);
    }
}

static void scan(const void *args) {
    const scan_args *a = args;
    scan_job job = {a, find_starts(&a->step, &a->ssm)};
    parallel_for(a->step.sequences * a->step.heads, scan_task, &job);
    free(job.starts.copy);
}

static void span_norm_task(const void *args, int64_t row) {
    const span_norm_args *a = args;
    const int64_t span = a->span, dim = a->head_dim;
    const float *y = row_of(a->y, row), *squares = row_of(a->squares, row), eps = a->eps;
    float *out = a->out + row * a->heads * dim;
    for (int64_t start = a->first / span * span; start < a->first + a->heads; start += span) {
        float total = 0;
        for (int64_t head = start; head < start + span; head++) total += squares[head];
        const float scale = 1 / sqrtf(total / (span * dim) + eps);
        const int64_t stop = MIN(start + span - a->first, a->heads) * dim;
        for (int64_t i = MAX(start - a->first, 0) * dim; i < stop; i++)
            out[i] = y[i] * scale * a->weight[i];
    }
}

static void span_norm(const void *args) {
    parallel_for(((const span_norm_args *)args)->rows, span_norm_task, args);
}
