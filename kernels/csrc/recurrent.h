// What the recurrent ops share: strips of columns, and the states that sequences start from.

#define STRIP_VECTORS 4

// Calls function(context, column, vectors, lanes) on strips that cover a head's columns. A strip
// has a constant number of vectors, each holding `lanes` columns.
#define FOR_EACH_STRIP(function, context, width)                                                   \
    do {                                                                                           \
        int64_t at = 0;                                                                            \
        for (; at + STRIP_VECTORS * LANES <= (width); at += STRIP_VECTORS * LANES)                 \
            function(context, at, STRIP_VECTORS, LANES);                                           \
        for (; at + 2 * LANES <= (width); at += 2 * LANES) function(context, at, 2, LANES);        \
        for (; at + LANES <= (width); at += LANES) function(context, at, 1, LANES);                \
        if (at < (width)) function(context, at, 1, (width) - at);                                  \
    } while (0)

INLINE float *state_at(const state_band *band, int64_t slot, int64_t head, int64_t plane) {
    return band->data + offset_of(&band->strides, slot, head, plane);
}

static bool a_source_is_anothers_target(const recurrent_step *step) {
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

static start_states find_starts(const recurrent_step *step, const state_band *band) {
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
INLINE const float *start_of(const start_states *starts, const recurrent_step *step,
                             int64_t sequence, int64_t head, int64_t plane) {
    if (step->sources[sequence] < 0) return NULL;
    return state_at(&starts->band, starts->copy ? sequence : step->sources[sequence], head, plane);
}

INLINE void prefetch_floats(const float *first, int64_t count) {
    for (int64_t i = 0; i < count; i += CACHE_LINE / sizeof(float)) prefetch_line(first + i);
}

// With a task for each head of each sequence, the state that this thread will probably need next.
INLINE const float *start_after(const start_states *starts, const recurrent_step *step,
                                int64_t task) {
    const int64_t sequence = (task + 1) / step->heads, head = (task + 1) % step->heads;
    return sequence < step->sequences ? start_of(starts, step, sequence, head, 0) : NULL;
}
