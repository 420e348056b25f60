// The causal convolution. A task takes some channels of one sequence through all its rows, with
// the same arithmetic for each, so N rows at once equal N steps.

typedef struct {
    const causal_conv_args *args;
    start_states x_starts, bc_starts;
} conv_job;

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

    float *history = thread_scratch(taps * bytes); // a copy, as the source may be a target
    const float *start = start_of(is_x ? &job->x_starts : &job->bc_starts, step, sequence, head,
                                  plane);
    if (start) memcpy(history, start, (taps - 1) * bytes);
    else memset(history, 0, (taps - 1) * bytes);
    float *window[taps];
    for (int64_t tap = 0; tap < taps; tap++) window[(tap + 1) % taps] = history + tap * width;

    for (int64_t row = step->row_starts[sequence]; row < step->row_starts[sequence + 1]; row++) {
        float *input = row_of(a->xbc, row) + channel, *oldest = window[0];
        const float *output_gate = NULL;
        if (a->input_gate.data) { // then the window never leaves the history's memory
            const float *input_gate = row_of(a->input_gate, row) + channel;
            for (int64_t i = 0; i < width; i++) oldest[i] = input[i] * input_gate[i];
            input = oldest, output_gate = row_of(a->output_gate, row) + channel;
        }
        for (int64_t tap = 1; tap < taps; tap++) window[tap - 1] = window[tap];
        window[taps - 1] = input;
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            vec sum = a->bias ? load_some(a->bias + channel + i, left, 0) : splat(0);
            for (int64_t tap = 0; tap < taps; tap++)
                sum = multiply_add(load_some(a->weight + tap * channels + channel + i, left, 0),
                                   load_some(window[tap] + i, left, 0), sum);
            sum = output_gate ? sum * load_some(output_gate + i, left, 0) : silu(sum);
            store_some(a->out + row * channels + channel + i, left, sum);
        }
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
