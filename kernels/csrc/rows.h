// Ops that treat each row alone.

INLINE void layer_norm(float *out, const float *x, const add_norm_args *a) {
    const int64_t width = a->width;
    vec sums = splat(0);
    for (int64_t i = 0; i < width; i += LANES) sums += load_some(x + i, width - i, 0);
    const float mean = sum_of_lanes(sums) / width;
    for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;
    rms_norm(out, out, a->weight, width, a->eps);
    for (int64_t i = 0; i < width; i++) out[i] += a->bias[i];
}

static void add_norm_task(const void *args, int64_t row) {
    const add_norm_args *a = args;
    float *residual = row_of(a->residual, row);
    if (a->x.data) {
        const float *x = row_of(a->x, row), scale = a->x_scale, sum_scale = a->sum_scale;
        for (int64_t i = 0; i < a->width; i++)
            residual[i] = (residual[i] + x[i] * scale) * sum_scale;
    }
    if (a->bias) layer_norm(a->out + row * a->width, residual, a);
    else rms_norm(a->out + row * a->width, residual, a->weight, a->width, a->eps);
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

// The normal distribution's share below x, to 1e-7. Abramowitz and Stegun, formula 26.2.17.
INLINE vec normal_share(vec x) {
    const vec t = 1 / (1 + 0.2316419f * (vec)((uvec)x & 0x7fffffff));
    const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
    vec series = splat(1.330274429f);
    UNROLL for (int i = 0; i < 5; i++) series = multiply_add(series, t, splat(terms[i]));
    const vec tail = 0.39894228f * exponential(-0.5f * x * x) * series;
    return choose(x < splat(0), tail, 1 - tail);
}

static void gelu_task(const void *args, int64_t row) {
    const gelu_args *a = args;
    const int64_t width = a->width;
    for (int64_t i = 0; i < width; i += LANES) {
        const vec x = load_some(row_of(a->x, row) + i, width - i, 0);
        const vec share =
            a->exact ? normal_share(x) : sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
        store_some(a->out + row * width + i, width - i, x * share);
    }
}

static void gelu(const void *args) {
    parallel_for(((const gelu_args *)args)->rows, gelu_task, args);
}

static void take_rows(const void *args) {
    const take_rows_args *a = args;
    for (int64_t row = 0; row < a->rows; row++)
        memcpy(row_of(a->out, row), row_of(a->x, a->indices ? a->indices[row] : row),
               a->width * sizeof(float));
}
