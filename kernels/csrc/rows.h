// Ops that treat each row alone.

static void add_norm_task(const void *args, int64_t row) {
    const add_norm_args *a = args;
    float *residual = a->residual + row * a->width;
    if (a->x) {
        const float *x = a->x + row * a->x_stride;
        for (int64_t i = 0; i < a->width; i++) residual[i] += x[i];
    }
    rms_norm(a->out + row * a->width, residual, a->weight, a->width, a->eps);
}

static void add_norm(const void *args) {
    parallel_for(((const add_norm_args *)args)->rows, add_norm_task, args);
}

static void gated_silu_task(const void *args, int64_t row) {
    const gated_silu_args *a = args;
    const int64_t width = a->width;
    const float *gates = a->x + row * a->x_stride, *values = gates + width;
    float *out = a->out + row * width;
    for (int64_t i = 0; i < width; i += LANES) {
        vec gate = load_some(gates + i, width - i, 0);
        vec decay = exponential((vec)((uvec)gate | 0x80000000)); // e^-|gate| cannot overflow
        vec sigmoid = choose(gate < splat(0), decay, splat(1)) / (splat(1) + decay);
        store_some(out + i, width - i, gate * sigmoid * load_some(values + i, width - i, 0));
    }
}

static void gated_silu(const void *args) {
    parallel_for(((const gated_silu_args *)args)->rows, gated_silu_task, args);
}

static void take_rows(const void *args) {
    const take_rows_args *a = args;
    for (int64_t row = 0; row < a->rows; row++)
        memcpy(a->out + row * a->width, a->x + a->indices[row] * a->x_stride,
               a->width * sizeof(float));
}
