// Ops that treat each row alone.

static void add_norm_task(const void *args, int64_t row) {
    const add_norm_args *a = args;
    float *residual = row_of(a->residual, row);
    if (a->x.data) {
        const float *x = row_of(a->x, row), scale = a->x_scale, sum_scale = a->sum_scale;
        for (int64_t i = 0; i < a->width; i++)
            residual[i] = (residual[i] + x[i] * scale) * sum_scale;
    }
    rms_norm(a->out + row * a->width, residual, a->weight, a->width, a->eps);
}

static void add_norm(const void *args) {
    parallel_for(((const add_norm_args *)args)->rows, add_norm_task, args);
}

static void head_squares_task(const void *args, int64_t row) {
    const head_squares_args *a = args;
    const float *x = row_of(a->x, row);
    for (int64_t head = 0; head < a->heads; head++)
        a->out[row * a->heads + head] = sum_of_squares(x + head * a->head_dim, a->head_dim);
}

static void head_squares(const void *args) {
    parallel_for(((const head_squares_args *)args)->rows, head_squares_task, args);
}

static void sigmoid_gate_task(const void *args, int64_t row) {
    const sigmoid_gate_args *a = args;
    const float *x = row_of(a->x, row), *gates = row_of(a->gates, row);
    for (int64_t i = 0, left = a->width; left > 0; i += LANES, left -= LANES) {
        vec gated = load_some(x + i, left, 0) * sigmoid(load_some(gates + i, left, 0));
        store_some(a->out + row * a->width + i, left, gated);
    }
}

static void sigmoid_gate(const void *args) {
    parallel_for(((const sigmoid_gate_args *)args)->rows, sigmoid_gate_task, args);
}

static void soft_cap_task(const void *args, int64_t row) {
    const soft_cap_args *a = args;
    const float *x = row_of(a->x, row), cap = a->cap;
    float *out = a->out + row * a->width;
    for (int64_t i = 0, left = a->width; left > 0; i += LANES, left -= LANES)
        store_some(out + i, left, softly_capped(load_some(x + i, left, 0), cap));
}

static void soft_cap(const void *args) {
    parallel_for(((const soft_cap_args *)args)->rows, soft_cap_task, args);
}

// Keeps a NaN.
INLINE vec at_most(vec x, vec limit) { return choose(x > limit, limit, x); }

static void glu_task(const void *args, int64_t row) {
    const glu_args *a = args;
    const int64_t width = a->width;
    const vec slope = splat(a->slope), cubic = splat(a->cubic);
    const vec limit = splat(a->limit), offset = splat(a->offset);
    const float *gates = row_of(a->x, row), *values = gates + width;
    float *out = a->out + row * width;
    for (int64_t i = 0; i < width; i += LANES) {
        vec gate = at_most(load_some(gates + i, width - i, 0), limit);
        vec value = larger(at_most(load_some(values + i, width - i, 0), limit), -limit);
        vec opening = sigmoid(gate * (slope + cubic * gate * gate));
        store_some(out + i, width - i, gate * opening * (value + offset));
    }
}

static void glu(const void *args) { parallel_for(((const glu_args *)args)->rows, glu_task, args); }

static void relu_squared_task(const void *args, int64_t row) {
    const relu_squared_args *a = args;
    const int64_t width = a->width;
    for (int64_t i = 0; i < width; i += LANES) {
        vec x = load_some(row_of(a->x, row) + i, width - i, 0);
        store_some(a->out + row * width + i, width - i, choose(x < splat(0), splat(0), x * x));
    }
}

static void relu_squared(const void *args) {
    parallel_for(((const relu_squared_args *)args)->rows, relu_squared_task, args);
}

static void take_rows(const void *args) {
    const take_rows_args *a = args;
    for (int64_t row = 0; row < a->rows; row++)
        memcpy(row_of(a->out, row), row_of(a->x, a->indices ? a->indices[row] : row),
               a->width * sizeof(float));
}
