// Picks each row's experts, and adds up what they return. kernels/ops.py defines the routing.

// Fills `best` with the indices of the `wanted` largest merits, best first.
static void rank_best(int32_t *best, int64_t wanted, const float *merits, int64_t count) {
    for (int32_t i = 0; i < count; i++) {
        int64_t place = MIN(i, wanted);
        for (; place > 0 && merits[i] > merits[best[place - 1]]; place--)
            if (place < wanted) best[place] = best[place - 1];
        if (place < wanted) best[place] = i;
    }
}

static void score_experts(float *scores, const float *logits, const route_args *a) {
    const int64_t count = a->experts;
    if (a->scoring != SOFTMAX) {
        for (int64_t i = 0; i < count; i += LANES) {
            const vec logit = load_some(logits + i, count - i, 0);
            store(scores + i, a->scoring == SIGMOID ? sigmoid(logit) : softplus_lanes(logit));
        }
        if (a->scoring == SQRT_SOFTPLUS)
            for (int64_t i = 0; i < count; i++) scores[i] = sqrtf(scores[i]);
        return;
    }
    const float peak = largest_of(logits, count);
    vec totals = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        store(scores + i, exponential(load_some(logits + i, count - i, -INFINITY) - peak));
        totals += load(scores + i);
    }
    const float total = sum_of_lanes(totals);
    for (int64_t i = 0; i < count; i++) scores[i] /= total;
}

static void close_worst_groups(float *merits, const route_args *a) {
    const int64_t size = a->experts / a->groups, counted = a->bias ? MIN(2, size) : 1;
    float group_merits[a->groups];
    int32_t best[2], ranked[a->groups];
    for (int64_t group = 0; group < a->groups; group++) {
        const float *members = merits + group * size;
        rank_best(best, counted, members, size);
        group_merits[group] = members[best[0]] + (counted == 2 ? members[best[1]] : 0);
    }
    rank_best(ranked, a->groups, group_merits, a->groups);
    for (int64_t place = a->top_groups; place < a->groups; place++)
        for (int64_t i = 0; i < size; i++) merits[ranked[place] * size + i] = -INFINITY;
}

static void route_task(const void *args, int64_t row) {
    const route_args *a = args;
    const int64_t top_k = a->top_k, padded = ROUND_UP(a->experts, LANES);
    const float *logits = row_of(a->logits, row), scale = a->scale;
    int32_t *ids = a->ids + row * top_k;
    float *weights = a->weights + row * top_k;
    const bool padding = a->slots && a->slots[row] < 0;
    if (padding || !all_finite(logits, a->experts)) {
        for (int64_t i = 0; i < top_k; i++)
            ids[i] = padding ? -1 : i, weights[i] = padding ? 0 : NAN;
        return;
    }

    float *scores = thread_scratch(2 * padded * sizeof(float)), *merits = scores + padded;
    score_experts(scores, logits, a);
    for (int64_t i = 0; i < a->experts; i++)
        merits[i] = a->bias ? scores[i] + a->bias[i] : logits[i];
    if (a->top_groups < a->groups) close_worst_groups(merits, a);
    int32_t winners[top_k];
    if (a->table) memcpy(winners, a->table + a->tokens[row] * top_k, sizeof winners);
    else rank_best(winners, top_k, merits, a->experts);

    float total = 0;
    for (int64_t i = 0; i < top_k; i++) total += scores[winners[i]];
    total = a->normalize ? total + 1e-20f : 1;
    for (int64_t i = 0; i < top_k; i++) {
        int64_t place = 0;
        for (int64_t j = 0; j < top_k; j++) place += winners[j] < winners[i];
        ids[place] = winners[i], weights[place] = scores[winners[i]] / total * scale;
        if (a->expert_scales) weights[place] *= a->expert_scales[winners[i]];
    }
}

static void route(const void *args) {
    parallel_for(((const route_args *)args)->rows, route_task, args);
}

static void combine_task(const void *args, int64_t row) {
    const combine_args *a = args;
    for (int64_t i = 0, left = a->width; left > 0; i += LANES, left -= LANES) {
        vec sum = splat(0);
        for (int64_t choice = 0; choice < a->top_k; choice++) {
            float weight = a->weights.data ? row_of(a->weights, row)[choice] : 1;
            sum += load_some(row_of(a->outputs, row * a->top_k + choice) + i, left, 0) * weight;
        }
        if (a->shared.data) sum += load_some(row_of(a->shared, row) + i, left, 0);
        store_some(a->out + row * a->width + i, left, sum);
    }
}

static void combine(const void *args) {
    parallel_for(((const combine_args *)args)->rows, combine_task, args);
}
