// From a row of logits to a token. kernels/ops.py defines the draw.

// The total of the weights that reach `floor`, or their count.
INLINE float measure_from(const float *weights, int64_t padded, float floor, bool count) {
    vec totals[PANEL_VECTORS] = {0};
    for (int64_t i = 0; i < padded; i += PANEL)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            vec weight = load(weights + i + v * LANES);
            totals[v] += choose(weight >= floor, count ? splat(1) : weight, splat(0));
        }
    UNROLL for (int v = 1; v < PANEL_VECTORS; v++) totals[0] += totals[v];
    return sum_of_lanes(totals[0]);
}

// The highest floor, `floor` or above, that keeps the wanted measure. Positive floats order as
// their bits do, so bisection finds it exactly and nothing is sorted.
INLINE float raise_floor(const float *weights, int64_t padded, float floor, float wanted,
                         bool count) {
    uint32_t low = bits_of(floor), high = bits_of(1);
    while (low < high) {
        uint32_t middle = low + (high - low + 1) / 2;
        if (measure_from(weights, padded, float_of(middle), count) >= wanted) low = middle;
        else high = middle - 1;
    }
    return float_of(low);
}

// SplitMix64 at the given step from `key`, as a number in (0, 1).
INLINE double uniform(uint64_t key, uint64_t token) {
    uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return ((int64_t)((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52;
}

static int32_t draw(const sample_args *a, int64_t row) {
    const int64_t vocab = a->vocab, padded = ROUND_UP(vocab, PANEL);
    const float *logits = a->logits + row * a->stride;
    const float peak = largest_of(logits, vocab), temperature = a->temperature[row];
    if (!isfinite(peak)) return -1;
    if (temperature == 0) {
        int32_t token = 0;
        while (token + LANES <= vocab && largest_lane(load(logits + token)) != peak) token += LANES;
        while (logits[token] != peak) token++;
        return token;
    }

    float *weights = a->weights + row * padded;
    for (int64_t i = 0; i < padded; i += LANES) {
        vec logit = load_some(logits + i, vocab - i, -INFINITY);
        store(weights + i, exponential((logit - peak) / temperature));
    }
    float floor = 0;
    if (a->top_k[row] > 0) floor = raise_floor(weights, padded, floor, a->top_k[row], true);
    if (a->top_p[row] < 1) {
        float wanted = a->top_p[row] * measure_from(weights, padded, floor, false);
        floor = raise_floor(weights, padded, floor, wanted, false);
    }

    int32_t winner = -1;
    double best = 0;
    for (int32_t token = 0; token < vocab; token++) {
        if (weights[token] < floor) continue;
        double u = uniform(a->keys[row], token);
        if (weights[token] <= best * u) continue; // -log(1 - u) >= u, so it cannot win
        double score = weights[token] / -log1p(-u);
        if (score > best) best = score, winner = token;
    }
    return winner;
}

static void sample_task(const void *args, int64_t row) {
    ((const sample_args *)args)->out[row] = draw(args, row);
}

static void sample(const void *args) {
    parallel_for(((const sample_args *)args)->rows, sample_task, args);
}

static void log_sum_exp_task(const void *args, int64_t row) {
    const log_sum_exp_args *a = args;
    const float *logits = a->logits + row * a->stride;
    const float peak = largest_of(logits, a->vocab);
    vec total = splat(0);
    for (int64_t i = 0; i < a->vocab; i += LANES)
        total += exponential(load_some(logits + i, a->vocab - i, -INFINITY) - peak);
    a->out[row] = peak + logf(sum_of_lanes(total));
}

static void log_sum_exp(const void *args) {
    parallel_for(((const log_sum_exp_args *)args)->rows, log_sum_exp_task, args);
}
