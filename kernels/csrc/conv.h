// The causal convolution. A task takes some channels of one sequence through all its rows, with
// the same arithmetic for each, so N rows at once equal N steps.

#define CONV_ROWS_AHEAD 4 // rows lie too far apart for the hardware to prefetch them

typedef struct {
    const causal_conv_args *args;
    start_states x_starts, bc_starts;
} conv_job;

typedef struct {
    float *const *window;
    const float *weight, *bias;
    float *out;
    int64_t taps, channels;
    bool gated;
} conv_row;

INLINE void conv_strip(const conv_row *r, int64_t column, int vectors, int64_t lanes) {
    vec sums[STRIP_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
        sums[v] = r->bias ? load_some(r->bias + column + v * LANES, lanes, 0) : splat(0);
    for (int64_t tap = 0; tap < r->taps; tap++) {
        const float *weight = r->weight + tap * r->channels + column, *x = r->window[tap] + column;
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] = multiply_add(load_some(weight + v * LANES, lanes, 0),
                                   load_some(x + v * LANES, lanes, 0), sums[v]);
    }
    if (!r->gated) UNROLL for (int v = 0; v < vectors; v++) sums[v] = silu(sums[v]);
    UNROLL for (int v = 0; v < vectors; v++)
        store_some(r->out + column + v * LANES, lanes, sums[v]);
}

INLINE void multiply_by(float *x, const float *factors, int64_t count) {
    for (int64_t i = 0; i < count; i++) x[i] *= factors[i];
}

// A task's piece of the channels is one head's x, or one group's B or C.
static void conv_task(const void *context, int64_t task) {
    const conv_job *job = context;
    const causal_conv_args *a = job->args;
    const recurrent_step *step = &a->step;
    const int64_t pieces = step->heads + 2 * step->groups, sequence = task / pieces;
    const int64_t piece = task % pieces, bc_piece = piece - step->heads, taps = a->taps;
    const bool is_x = bc_piece < 0;
    const int64_t head = is_x ? piece : bc_piece % step->groups;
    const int64_t plane = is_x ? 0 : bc_piece / step->groups;
    const int64_t width = is_x ? step->head_dim : step->state_size, bytes = width * sizeof(float);
    const int64_t x_channels = step->heads * step->head_dim;
    const int64_t channels = x_channels + 2 * step->groups * step->state_size;
    const int64_t channel = is_x ? piece * width : x_channels + bc_piece * width;

    // The last inputs, oldest first, in a ring. They are copies, as the source may be a target.
    float *ring = thread_scratch(taps * bytes), *window[taps];
    const float *start = start_of(is_x ? &job->x_starts : &job->bc_starts, step, sequence, head,
                                  plane);
    if (start) memcpy(ring, start, (taps - 1) * bytes);
    else memset(ring, 0, (taps - 1) * bytes);
    for (int64_t tap = 0; tap < taps; tap++) window[(tap + 1) % taps] = ring + tap * width;

    for (int64_t row = step->row_starts[sequence]; row < step->row_starts[sequence + 1]; row++) {
        float *newest = window[0], *out = a->out + row * channels + channel;
        for (int64_t tap = 1; tap < taps; tap++) window[tap - 1] = window[tap];
        window[taps - 1] = memcpy(newest, row_of(a->xbc, row) + channel, bytes);
        prefetch_floats(row_of(a->xbc, row + CONV_ROWS_AHEAD) + channel, width);
        prefetch_floats(out + CONV_ROWS_AHEAD * channels, width);
        const bool gated = a->input_gate.data;
        if (gated) multiply_by(newest, row_of(a->input_gate, row) + channel, width);
        const conv_row r = {window, a->weight + channel, a->bias ? a->bias + channel : NULL,
                            out, taps, channels, gated};
        FOR_EACH_STRIP(conv_strip, &r, width);
        if (gated) multiply_by(out, row_of(a->output_gate, row) + channel, width);
        if (step->targets[row] < 0) continue;
        float *kept = state_at(is_x ? &a->x_band : &a->bc_band, step->targets[row], head, plane);
        for (int64_t tap = 1; tap < taps; tap++)
            memcpy(kept + (tap - 1) * width, window[tap], bytes);
    }
}

static void causal_conv(const void *args) {
    const causal_conv_args *a = args;
    const recurrent_step *step = &a->step;
    conv_job job = {a, find_starts(step, &a->x_band), find_starts(step, &a->bc_band)};
    parallel_for(step->sequences * (step->heads + 2 * step->groups), conv_task, &job);
    free(job.x_starts.copy), free(job.bc_starts.copy);
}
