// Hyper-connections: how a branch reads and writes several residual streams. See kernels/ops.py.

// Divides each of n lines by its sum + eps. Rows have the steps n and 1, and columns 1 and n.
INLINE void normalise_lines(float *matrix, int64_t n, int64_t apart, int64_t step, float eps) {
    for (float *line = matrix; line < matrix + n * apart; line += apart) {
        float sum = 0;
        for (int64_t i = 0; i < n; i++) sum += line[i * step];
        for (int64_t i = 0; i < n; i++) line[i * step] /= sum + eps;
    }
}

static void sinkhorn(float *matrix, const float *logits, int64_t n, int64_t iterations, float eps) {
    for (int64_t i = 0; i < n; i++) {
        const float peak = largest_of(logits + i * n, n);
        for (int64_t j = 0; j < n; j++) matrix[i * n + j] = expf(logits[i * n + j] - peak);
    }
    normalise_lines(matrix, n, n, 1, 0);
    for (int64_t i = 0; i < n * n; i++) matrix[i] += eps;
    for (int64_t turn = 0; turn < iterations; turn++) {
        if (turn) normalise_lines(matrix, n, n, 1, eps);
        normalise_lines(matrix, n, 1, n, eps);
    }
}

static void read_streams_task(const void *args, int64_t row) {
    const read_streams_args *a = args;
    const int64_t n = a->count, width = a->width;
    const float *streams = row_of(a->streams, row), eps = a->eps, norm_eps = a->norm_eps;
    const float scale = 1 / sqrtf(sum_of_squares(streams, n * width) / (n * width) + norm_eps);
    float logits[a->mixes], shares[n];
    for (int64_t i = 0; i < a->mixes; i++)
        logits[i] = row_of(a->logits, row)[i] * scale * a->scales[i] + a->biases[i];
    for (int64_t i = 0; i < n; i++) shares[i] = 1 / (1 + expf(-logits[i])) + eps;
    for (int64_t at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        vec sum = splat(0);
        for (int64_t i = 0; i < n; i++)
            sum = multiply_add(splat(shares[i]), load_some(streams + i * width + at, left, 0), sum);
        store_some(a->out + row * width + at, left, sum);
    }
    if (a->mixes == n) return;
    float *gains = a->mixing + row * (n + n * n);
    for (int64_t i = 0; i < n; i++) gains[i] = 2 / (1 + expf(-logits[n + i]));
    sinkhorn(gains + n, logits + 2 * n, n, a->iterations, eps);
}

static void read_streams(const void *args) {
    parallel_for(((const read_streams_args *)args)->rows, read_streams_task, args);
}

static void write_streams_task(const void *args, int64_t row) {
    const write_streams_args *a = args;
    const int64_t n = a->count, width = a->width;
    const float *gains = row_of(a->mixing, row), *matrix = gains + n;
    float *streams = row_of(a->streams, row);
    vec before[n];
    for (int64_t at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        const vec output = load_some(row_of(a->output, row) + at, left, 0);
        for (int64_t i = 0; i < n; i++) before[i] = load_some(streams + i * width + at, left, 0);
        for (int64_t j = 0; j < n; j++) {
            vec sum = output * gains[j];
            for (int64_t i = 0; i < n; i++)
                sum = multiply_add(splat(matrix[i * n + j]), before[i], sum);
            store_some(streams + j * width + at, left, sum);
        }
    }
}

static void write_streams(const void *args) {
    parallel_for(((const write_streams_args *)args)->rows, write_streams_task, args);
}
