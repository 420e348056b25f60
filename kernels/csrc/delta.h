// The gated delta rule. A task takes one head of one sequence through all its rows, with the same
// arithmetic for each, so N rows at once equal N steps.
//
// A state's columns do not interact. So a strip of them goes through all the rows while it stays in
// the nearest cache, and the pass that updates it for one row also recalls the next row's key.

#define UNIT_LENGTH_EPS 1e-6f

// Keys and queries are used as they come, and the sums over them are scaled to unit length.
typedef struct {
    float decay, rate, key_scale, query_scale;
    // Where each row of the state has its own decay, `decay` is 1 and the key that recalls is
    // multiplied by them. Otherwise they all lie at `decay`, and that key is the plain one.
    const float *decays, *recalling_key;
} delta_factors;

typedef struct {
    const delta_rule_args *args;
    const delta_factors *factors; // of each of its rows
    const float *start, *ahead;   // its own state and the next task's, or null for zeros
    float *working;               // one strip, for rows that have no target
    int64_t head, first_row, stop_row, key_column, query_column;
} delta_head;

INLINE void delta_strip(const delta_head *h, int64_t column, int vectors, int64_t lanes) {
    const delta_rule_args *a = h->args;
    const int64_t dim = a->step.head_dim, size = a->step.state_size, width = vectors * LANES;
    const int64_t value_column = h->head * dim + column;
    const float *from = h->start ? h->start + column
                                 : memset(h->working, 0, size * width * sizeof(float));
    int64_t from_stride = h->start ? dim : width;
    const float *key = h->factors->recalling_key;
    const int64_t decay_stride = a->decays_by_row;

    vec recalled[STRIP_VECTORS], errors[STRIP_VECTORS], sums[STRIP_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) recalled[v] = splat(0);
    // Memory is kept busy: this pass fetches half as much of the next state, and the last the rest.
    const float *ahead = h->ahead ? h->ahead + column * size : NULL;
    for (int64_t n = 0; n < size; n++) {
        if (ahead) prefetch_floats(ahead + n * width / 2, width / 2);
        UNROLL for (int v = 0; v < vectors; v++) {
            const vec state = load_some(from + n * from_stride + v * LANES, lanes, 0);
            recalled[v] = multiply_add(splat(key[n]), state, recalled[v]);
        }
    }

    for (int64_t row = h->first_row; row < h->stop_row; row++) {
        const delta_factors f = h->factors[row - h->first_row];
        const float *inputs = row_of(a->vkq, row), *query = inputs + h->query_column;
        const bool last = row + 1 == h->stop_row;
        const float *next_key = h->factors[row - h->first_row + !last].recalling_key;
        key = inputs + h->key_column;
        const int32_t target = a->step.targets[row];
        float *to = target < 0 ? h->working : state_at(&a->ssm, target, h->head, 0) + column;
        const int64_t to_stride = target < 0 ? width : dim;
        UNROLL for (int v = 0; v < vectors; v++) {
            const vec value = load_some(inputs + value_column + v * LANES, lanes, 0);
            errors[v] = (value - recalled[v] * (f.decay * f.key_scale)) * (f.rate * f.key_scale);
            recalled[v] = sums[v] = splat(0);
        }
        for (int64_t n = 0; n < size; n++) {
            if (ahead && last) prefetch_floats(ahead + (size + n) * width / 2, width / 2);
            const vec k = splat(key[n]), q = splat(query[n]), next = splat(next_key[n]);
            const vec decay = splat(f.decays[n * decay_stride]);
            UNROLL for (int v = 0; v < vectors; v++) {
                vec state = load_some(from + n * from_stride + v * LANES, lanes, 0) * decay;
                state = multiply_add(k, errors[v], state);
                store_some(to + n * to_stride + v * LANES, lanes, state);
                sums[v] = multiply_add(q, state, sums[v]);
                recalled[v] = multiply_add(next, state, recalled[v]);
            }
        }
        float *y = a->out + row * a->step.heads * dim + value_column;
        UNROLL for (int v = 0; v < vectors; v++)
            store_some(y + v * LANES, lanes, sums[v] * f.query_scale);
        from = to, from_stride = to_stride;
    }
}

INLINE float inverse_length(const float *x, int64_t width) {
    return 1 / sqrtf(sum_of_squares(x, width) + UNIT_LENGTH_EPS);
}

// `room` takes a decay for each row of the state, and then the key times those.
static void decay_by_row(delta_factors *f, float *room, const delta_rule_args *a, int64_t row,
                         int64_t head) {
    const int64_t size = a->step.state_size;
    const float *dt = row_of(a->dt, row) + head * size, *bias = a->dt_bias + head * size;
    for (int64_t n = 0, left = size; left > 0; n += LANES, left -= LANES) {
        const vec step = softplus_lanes(load_some(dt + n, left, 0) + load_some(bias + n, left, 0));
        const vec decay = exponential(step * a->a[head]);
        store_some(room + n, left, decay);
        store_some(room + size + n, left, decay * load_some(f->recalling_key + n, left, 0));
    }
    f->decays = room, f->recalling_key = room + size;
}

typedef struct {
    const delta_rule_args *args;
    start_states starts;
} delta_job;

static void delta_task(const void *context, int64_t task) {
    const delta_job *job = context;
    const delta_rule_args *a = job->args;
    const recurrent_step *step = &a->step;
    const int64_t heads = step->heads, dim = step->head_dim, size = step->state_size;
    const int64_t sequence = task / heads, head = task % heads;
    const int64_t first = step->row_starts[sequence], stop = step->row_starts[sequence + 1];
    if (first == stop) return;
    const int64_t key_column = b_column_of(step, head), strip = size * STRIP_VECTORS * LANES;
    const int64_t query_column = key_column + step->groups * size;

    const int64_t row_bytes = sizeof(delta_factors) + a->decays_by_row * 2 * size * sizeof(float);
    float *working = thread_scratch(strip * sizeof(float) + (stop - first) * row_bytes);
    delta_factors *factors = (delta_factors *)(working + strip);
    float *decays = (float *)(factors + (stop - first));
    for (int64_t row = first; row < stop; row++) {
        delta_factors *f = factors + (row - first);
        *f = (delta_factors){
            .decay = 1,
            .decays = &f->decay,
            .recalling_key = row_of(a->vkq, row) + key_column,
            .rate = 1 / (1 + expf(-row_of(a->beta, row)[head])),
            .key_scale = inverse_length(row_of(a->vkq, row) + key_column, size),
            .query_scale = inverse_length(row_of(a->vkq, row) + query_column, size) / sqrtf(size),
        };
        if (a->decays_by_row) decay_by_row(f, decays + (row - first) * 2 * size, a, row, head);
        else f->decay = expf(softplus(row_of(a->dt, row)[head] + a->dt_bias[head]) * a->a[head]);
    }

    const delta_head h = {a, factors, start_of(&job->starts, step, sequence, head, 0),
                          start_after(&job->starts, step, task), working,
                          head, first, stop, key_column, query_column};
    FOR_EACH_STRIP(delta_strip, &h, dim);

    for (int64_t row = first; row < stop; row++) {
        float *y = a->out + (row * heads + head) * dim;
        const float *gate = row_of(a->gate, row) + head * dim;
        rms_norm(y, y, a->norm + head * dim, dim, a->eps);
        for (int64_t i = 0, left = dim; left > 0; i += LANES, left -= LANES) {
            const vec g = load_some(gate + i, left, 0);
            const vec opening = a->sigmoid_gate ? sigmoid(g) : silu(g);
            store_some(y + i, left, load_some(y + i, left, 0) * opening);
        }
    }
}

static void delta_rule(const void *args) {
    const delta_rule_args *a = args;
    delta_job job = {a, find_starts(&a->step, &a->ssm)};
    parallel_for(a->step.sequences * a->step.heads, delta_task, &job);
    free(job.starts.copy);
}
