// The Mamba-2 conv, scan and norm. A task takes one head of one sequence through all its rows,
// with the same arithmetic for each, so N rows at once equal N steps.

#define STRIP_VECTORS 4

INLINE float *state_at(const state_band *band, int64_t slot, int64_t head, int64_t plane) {
    return band->data + offset_of(&band->strides, slot, head, plane);
}

static bool a_source_is_anothers_target(const mamba_step *step) {
    for (int64_t writer = 0; writer < step->sequences; writer++)
        for (int64_t row = step->row_starts[writer]; row < step->row_starts[writer + 1]; row++) {
            const int32_t target = step->targets[row];
            if (target < 0) continue;
            int32_t readers = 0;
            for (int64_t i = 0; i < step->sequences; i++) readers += step->sources[i] == target;
            if (readers > (step->sources[writer] == target)) return true;
        }
    return false;
}

// Where the sequences' starting states lie: in their slots or, if one could be overwritten before
// it is read, in a copy with a slot for each sequence.
typedef struct {
    state_band band;
    float *copy; // for the caller to free
} start_states;

static start_states find_starts(const mamba_step *step, const state_band *band) {
    if (!band->width || !a_source_is_anothers_target(step)) return (start_states){*band, NULL};
    const int64_t head_floats = band->planes * band->width, slot_floats = band->heads * head_floats;
    start_states starts = {*band, malloc(step->sequences * slot_floats * sizeof(float))};
    if (!starts.copy) abort();
    starts.band.data = starts.copy;
    starts.band.strides = (page_strides){slot_floats, head_floats, band->width};
    for (int64_t i = 0; i < step->sequences; i++)
        for (int64_t head = 0; step->sources[i] >= 0 && head < band->heads; head++)
            for (int64_t plane = 0; plane < band->planes; plane++)
                memcpy(state_at(&starts.band, i, head, plane),
                       state_at(band, step->sources[i], head, plane), band->width * sizeof(float));
    return starts;
}

// Null if the sequence starts from zeros.
INLINE const float *start_of(const start_states *starts, const mamba_step *step, int64_t sequence,
                             int64_t head, int64_t plane) {
    if (step->sources[sequence] < 0) return NULL;
    return state_at(&starts->band, starts->copy ? sequence : step->sources[sequence], head, plane);
}

typedef struct {
    const causal_conv_args *args;
    start_states x_starts, bc_starts;
} conv_job;

// A task's piece of the channels is one head's x, or one group's B or C.
static void conv_task(const void *context, int64_t task) {
    const conv_job *job = context;
    const causal_conv_args *a = job->args;
    const mamba_step *step = &a->step;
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
    const float *window[taps];
    for (int64_t tap = 1; tap < taps; tap++) window[tap] = history + (tap - 1) * width;

    for (int64_t row = step->row_starts[sequence]; row < step->row_starts[sequence + 1]; row++) {
        for (int64_t tap = 1; tap < taps; tap++) window[tap - 1] = window[tap];
        window[taps - 1] = row_of(a->xbc, row) + channel;
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            vec sum = a->bias ? load_some(a->bias + channel + i, left, 0) : splat(0);
            for (int64_t tap = 0; tap < taps; tap++)
                sum = multiply_add(load_some(a->weight + tap * channels + channel + i, left, 0),
                                   load_some(window[tap] + i, left, 0), sum);
            store_some(a->out + row * channels + channel + i, left, silu(sum));
        }
        if (step->targets[row] < 0) continue;
        float *kept = state_at(is_x ? &a->x_band : &a->bc_band, step->targets[row], head, plane);
        for (int64_t tap = 1; tap < taps; tap++)
            memcpy(kept + (tap - 1) * width, window[tap], bytes);
    }
}

static void causal_conv(const void *args) {
    const causal_conv_args *a = args;
    const mamba_step *step = &a->step;
    conv_job job = {a, find_starts(step, &a->x_band), find_starts(step, &a->bc_band)};
    parallel_for(step->sequences * (step->heads + 2 * step->groups), conv_task, &job);
    free(job.x_starts.copy), free(job.bc_starts.copy);
}

// One row's update of one head's state, [state_size][head_dim]. `to` may equal `from`.
typedef struct {
    const float *from, *ahead, *x, *b, *c;
    float *to, *y;
    int64_t state_size, head_dim;
    float step, decay;
} recurrence;

// `vectors` vectors of columns, each holding `lanes`. No sum crosses lanes.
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

INLINE void advance(const recurrence *r) {
    int64_t column = 0;
    for (; column + STRIP_VECTORS * LANES <= r->head_dim; column += STRIP_VECTORS * LANES)
        advance_strip(r, column, STRIP_VECTORS, LANES);
    for (; column + 2 * LANES <= r->head_dim; column += 2 * LANES)
        advance_strip(r, column, 2, LANES);
    for (; column + LANES <= r->head_dim; column += LANES) advance_strip(r, column, 1, LANES);
    if (column < r->head_dim) advance_strip(r, column, 1, r->head_dim - column);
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

INLINE float step_size(float dt, float least, float most) {
    float softplus = dt > 20 ? dt : log1pf(expf(dt));
    return softplus < least ? least : softplus > most ? most : softplus; // keeps NaN
}

typedef struct {
    const scan_args *args;
    start_states starts;
} scan_job;

static void scan_task(const void *context, int64_t task) {
    const scan_job *job = context;
    const scan_args *a = job->args;
    const mamba_step *step = &a->step;
    const int64_t heads = step->heads, dim = step->head_dim, size = step->state_size;
    const int64_t sequence = task / heads, head = task % heads, next = task + 1;
    const int64_t b_column = heads * dim + head / (heads / step->groups) * size;

    float *working = thread_scratch(size * dim * sizeof(float)); // for rows that have no target
    recurrence r = {.from = start_of(&job->starts, step, sequence, head, 0),
                    .state_size = size, .head_dim = dim};
    if (!r.from) r.from = memset(working, 0, size * dim * sizeof(float));

    for (int64_t row = step->row_starts[sequence]; row < step->row_starts[sequence + 1]; row++) {
        const bool last = row + 1 == step->row_starts[sequence + 1];
        if (last && next < step->sequences * heads)
            r.ahead = start_of(&job->starts, step, next / heads, next % heads, 0);
        r.to = step->targets[row] < 0 ? working : state_at(&a->ssm, step->targets[row], head, 0);
        r.x = row_of(a->xbc, row) + head * dim;
        r.b = row_of(a->xbc, row) + b_column, r.c = r.b + step->groups * size;
        r.y = a->out + (row * heads + head) * dim;
        r.step = step_size(row_of(a->dt, row)[head] + a->dt_bias[head], a->dt_min, a->dt_max);
        r.decay = expf(r.step * a->a[head]);
        advance(&r);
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
