// Keeps bfloat16 weights in 12 bits each, and gives back every bit.
//
// A decode step is as slow as reading the weights, and nearly all of a matrix's lie within 16
// powers of two. So four bits of each exponent will do, and the few that need more are listed.
//
// A step is one pair of inputs of a group's four panels. It is stored as the first three panels,
// whose spare exponent bits hold the fourth.

#define STORED_PANELS 3
#define STORED_STEP_BYTES (STORED_PANELS * PANEL * 4)
#define STEP_WORDS (PANEL_GROUP * PANEL)
#define BOTH_HALVES(bits) ((uint32_t)(bits) * 0x10001u)
#define KEPT_BITS BOTH_HALVES(0x87ff)

INLINE int exponent_offset(const packed_weight *weight) { return weight->lowest_exponent << 7; }

INLINE int64_t squeezed_steps(const packed_weight *weight) { return CEIL_DIV(weight->inputs, 2); }

INLINE char *squeezed_step(const packed_weight *weight, int64_t group, int64_t step) {
    return (char *)weight->data + (group * squeezed_steps(weight) + step) * STORED_STEP_BYTES;
}

// Writes `count` steps as [step][panel][PANEL] pairs. `next` is the first misfit at or after
// `step`, and the result is the same for the step after those. It `is_hurried` if there is too
// little arithmetic between calls for that to do the prefetching.
INLINE const misfit *expand(float *out, const packed_weight *weight, int64_t group, int64_t step,
                            int64_t count, const misfit *next, bool is_hurried) {
    const uint32_t offset = BOTH_HALVES(exponent_offset(weight));
    const char *stored = squeezed_step(weight, group, step);
    for (float *at = out; at < out + count * STEP_WORDS; at += STEP_WORDS) {
        if (is_hurried) prefetch_ahead(stored);
        else
            UNROLL for (int i = 0; i < STORED_PANELS; i++)
                prefetch_line(stored + 1024 + i * PANEL * 4);
        UNROLL for (int lane = 0; lane < PANEL; lane += LANES) {
            uvec words[STORED_PANELS];
            UNROLL for (int i = 0; i < STORED_PANELS; i++) {
                words[i] = (uvec)load(stored + (i * PANEL + lane) * 4);
                store(at + i * PANEL + lane, (vec)((words[i] & KEPT_BITS) + offset));
            }
            const uvec fourth =
                (words[0] >> 11 & BOTH_HALVES(0x000f)) | (words[1] >> 7 & BOTH_HALVES(0x00f0)) |
                (words[2] >> 3 & BOTH_HALVES(0x0700)) | (words[2] << 1 & BOTH_HALVES(0x8000));
            store(at + STORED_PANELS * PANEL + lane, (vec)(fourth + offset));
        }
        stored += STORED_STEP_BYTES;
    }
    const misfit *end = weight->misfits + weight->misfit_starts[group + 1];
    const int64_t first = step * STEP_WORDS * 2, stop = first + count * STEP_WORDS * 2;
    for (; next < end && next->place < stop; next++)
        ((half_bits *)out)[next->place - first] = next->bits;
    return next;
}

INLINE const misfit *first_misfit(const packed_weight *weight, int64_t group) {
    return weight->misfits + weight->misfit_starts[group];
}

INLINE bool is_misfit(uint16_t value, uint16_t offset) {
    return (uint16_t)((value & 0x7fff) - offset) > 0x7ff;
}

// Into the entry after the group's start.
static void count_misfits_task(const void *args, int64_t group) {
    const squeeze_args *a = args;
    const int64_t size = STEP_WORDS * squeezed_steps(&a->weight) * 2;
    const half_bits *values = (const half_bits *)a->pairs + group * size;
    const uint16_t offset = exponent_offset(&a->weight);
    int32_t count = 0;
    for (int64_t i = 0; i < size; i++) count += is_misfit(values[i], offset);
    ((int32_t *)a->weight.misfit_starts)[group + 1] = count;
}

// Returns the end of the list.
INLINE misfit *squeeze_step(char *out, const void *step, uint16_t offset, misfit *list,
                            int32_t first_place) {
    const half_bits *values = step;
    uint16_t codes[PANEL_GROUP][PANEL * 2];
    for (int panel = 0; panel < PANEL_GROUP; panel++, values += PANEL * 2) {
        uint16_t spilled = 0;
        for (int i = 0; i < PANEL * 2; i++) {
            const uint16_t size = (values[i] & 0x7fff) - offset;
            codes[panel][i] = (values[i] & 0x8000) | (size & 0x7ff);
            spilled |= size > 0x7ff;
        }
        for (int i = 0; spilled && i < PANEL * 2; i++)
            if (is_misfit(values[i], offset))
                *list++ = (misfit){first_place + panel * PANEL * 2 + i, values[i]};
    }
    for (int i = 0; i < PANEL * 2; i++) {
        const uint16_t fourth = codes[STORED_PANELS][i];
        codes[0][i] |= (fourth & 0x000f) << 11;
        codes[1][i] |= (fourth & 0x00f0) << 7;
        codes[2][i] |= (fourth & 0x0700) << 3 | (fourth & 0x8000) >> 1;
    }
    memcpy(out, codes, STORED_STEP_BYTES);
    return list;
}

static void squeeze_task(const void *args, int64_t group) {
    const squeeze_args *a = args;
    const packed_weight *weight = &a->weight;
    const int64_t steps = squeezed_steps(weight);
    const float *pairs = (const float *)a->pairs + group * STEP_WORDS * steps;
    misfit *list = (misfit *)first_misfit(weight, group);
    for (int64_t first = 0; first < steps; first += LANES) {
        _Alignas(64) float block[LANES][STEP_WORDS];
        for (int output = 0; output < STEP_WORDS; output += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = load_some(pairs + (output + i) * steps + first, steps - first, 0);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(block[i] + output, square[i]);
        }
        for (int64_t step = first; step < MIN(first + LANES, steps); step++)
            list = squeeze_step(squeezed_step(weight, group, step), block[step - first],
                                exponent_offset(weight), list, step * STEP_WORDS * 2);
    }
}

// Without a list it only counts each group's misfits.
static void squeeze(const void *args) {
    const packed_weight *weight = &((const squeeze_args *)args)->weight;
    parallel_for(weight->panels / PANEL_GROUP, weight->misfits ? squeeze_task : count_misfits_task,
                 args);
}
