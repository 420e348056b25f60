// Rotates queries and keys by position, and appends keys and values to their pages.

// `norm` may be null, and there may be no pairs.
INLINE void rotate_head(float *restrict out, const float *head, const float *norm, float eps,
                        rotation by, int64_t position, int64_t head_dim) {
    float normed[head_dim];
    if (norm) {
        rms_norm(normed, head, norm, head_dim, eps);
        head = normed;
    }
    if (2 * by.pairs < head_dim) memcpy(out, head, head_dim * sizeof(float));
    for (int64_t pair = 0; pair < by.pairs; pair += by.distance) {
        const float *cosines = by.table + position * 2 * by.pairs + pair;
        const float *sines = cosines + by.pairs, *x = head + 2 * pair, *y = x + by.distance;
        const int64_t count = MIN(by.distance, by.pairs - pair);
        float *turned = out + 2 * pair;
        for (int64_t i = 0; i < count; i++) turned[i] = x[i] * cosines[i] - y[i] * sines[i];
        for (int64_t i = 0; i < count; i++)
            turned[by.distance + i] = y[i] * cosines[i] + x[i] * sines[i];
    }
}

static void rope_append_task(const void *args, int64_t row) {
    const rope_append_args *a = args;
    const kv_pages *pages = &a->pages;
    const int64_t dim = pages->width, slot = a->slots[row], position = a->positions[row];
    const int64_t width = a->query_heads * dim;
    const float *queries = row_of(a->qkv, row);
    float *out = a->queries + row * width;

    for (int64_t at = 0; at < width; at += dim)
        rotate_head(out + at, queries + at, a->query_norm, a->eps, a->rotations, position, dim);
    for (int64_t i = 0; a->query_scales && i < width; i++) out[i] *= a->query_scales[position];

    if (slot < 0 || a->parts == 1) return;
    for (int64_t head = 0; head < pages->heads; head++) {
        const float *key = queries + width + head * dim;
        const float *value = key + (a->parts - 2) * (pages->heads * dim - head * a->value_padding);
        float entry[dim], padded[dim];
        if (a->value_padding) {
            memset(padded, 0, sizeof padded);
            value = memcpy(padded, value, (dim - a->value_padding) * sizeof(float));
        }
        rotate_head(entry, key, a->key_norm, a->eps, a->rotations, position, dim);
        write_row(pages, row_in_slot(pages, slot, head, 0), entry);
        if (a->value_norm) rms_norm(entry, value, a->value_norm, dim, a->eps);
        write_row(pages, row_in_slot(pages, slot, head, 1), a->value_norm ? entry : value);
    }
}

static void rope_append(const void *args) {
    parallel_for(((const rope_append_args *)args)->rows, rope_append_task, args);
}

static void latent_append_task(const void *args, int64_t row) {
    const latent_append_args *a = args;
    const int64_t width = a->pages.width, rank = a->rank, rope = width - rank;
    const rotation by = {a->rotations, a->rotations ? rope / 2 : 0, rope / 2};

    for (int64_t head = 0; head < a->query_heads; head++) {
        float *query = a->out + (row * a->query_heads + head) * width;
        const float *rope_part = row_of(a->queries, row) + (head + 1) * a->query_width - rope;
        memcpy(query, row_of(a->absorbed, row) + head * rank, rank * sizeof(float));
        rotate_head(query + rank, rope_part, NULL, 0, by, a->positions[row], rope);
    }

    if (a->slots[row] < 0) return;
    float key[width];
    rms_norm(key, row_of(a->latent, row), a->norm, rank, a->eps);
    rotate_head(key + rank, row_of(a->latent, row) + rank, NULL, 0, by, a->positions[row], rope);
    write_row(&a->pages, row_in_slot(&a->pages, a->slots[row], 0, 0), key);
}

static void latent_append(const void *args) {
    parallel_for(((const latent_append_args *)args)->rows, latent_append_task, args);
}

static void rotate_heads_task(const void *args, int64_t row) {
    const rotate_heads_args *a = args;
    const int64_t dim = a->head_dim, pairs = a->rotations.pairs, skipped = a->skipped;
    float turn[2 * pairs], normed[dim];
    memcpy(turn, a->rotations.table + MAX(a->positions[row] - a->lag, 0) * 2 * pairs, sizeof turn);
    for (int64_t i = pairs; a->backwards && i < 2 * pairs; i++) turn[i] = -turn[i];
    const rotation by = {turn, pairs, a->rotations.distance};

    for (int64_t head = 0; head < a->heads; head++) {
        const float *x = row_of(a->x, row) + head * dim;
        float *out = a->out + (row * a->heads + head) * dim;
        if (a->norm) rms_norm(normed, x, a->norm, dim, a->eps), x = normed;
        memcpy(out, x, skipped * sizeof(float));
        rotate_head(out + skipped, x + skipped, NULL, 0, by, 0, dim - skipped);
    }
}

static void rotate_heads(const void *args) {
    parallel_for(((const rotate_heads_args *)args)->rows, rotate_heads_task, args);
}
