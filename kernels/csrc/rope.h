// Rotates queries and keys by position, and appends keys and values to their pages.

// `norm` and `rotation` may be null.
INLINE void rotate_head(float *restrict out, const float *head, const float *norm,
                        const float *rotation, int64_t head_dim, float eps) {
    float normed[head_dim];
    if (norm) {
        rms_norm(normed, head, norm, head_dim, eps);
        head = normed;
    }
    if (!rotation) {
        memcpy(out, head, head_dim * sizeof(float));
        return;
    }
    int64_t half = head_dim / 2;
    const float *cosines = rotation, *sines = rotation + half;
    for (int64_t i = 0; i < half; i++) out[i] = head[i] * cosines[i] - head[half + i] * sines[i];
    for (int64_t i = 0; i < half; i++)
        out[half + i] = head[half + i] * cosines[i] + head[i] * sines[i];
}

static void rope_append_task(const void *args, int64_t row) {
    const rope_append_args *a = args;
    const kv_pages *pages = &a->pages;
    const int64_t dim = pages->width, slot = a->slots[row];
    const float *queries = row_of(a->qkv, row);
    const float *keys = queries + a->query_heads * dim, *values = keys + pages->heads * dim;
    const float *rotation = a->rotations ? a->rotations + a->positions[row] * dim : NULL;

    for (int64_t head = 0; head < a->query_heads; head++)
        rotate_head(a->queries + (row * a->query_heads + head) * dim, queries + head * dim,
                    a->query_norm, rotation, dim, a->eps);

    for (int64_t head = 0; slot >= 0 && head < pages->heads; head++) {
        float key[dim];
        rotate_head(key, keys + head * dim, a->key_norm, rotation, dim, a->eps);
        write_row(pages, row_in_slot(pages, slot, head, 0), key);
        write_row(pages, row_in_slot(pages, slot, head, 1), values + head * dim);
    }
}

static void rope_append(const void *args) {
    parallel_for(((const rope_append_args *)args)->rows, rope_append_task, args);
}

static void latent_append_task(const void *args, int64_t row) {
    const latent_append_args *a = args;
    const int64_t width = a->pages.width, rank = a->rank, rope = width - rank;
    const float *rotation = a->rotations + a->positions[row] * rope;

    for (int64_t head = 0; head < a->query_heads; head++) {
        float *query = a->out + (row * a->query_heads + head) * width;
        const float *rope_part = row_of(a->queries, row) + (head + 1) * a->query_width - rope;
        memcpy(query, row_of(a->absorbed, row) + head * rank, rank * sizeof(float));
        rotate_head(query + rank, rope_part, NULL, rotation, rope, 0);
    }

    if (a->slots[row] < 0) return;
    float key[width];
    rms_norm(key, row_of(a->latent, row), a->norm, rank, a->eps);
    rotate_head(key + rank, row_of(a->latent, row) + rank, NULL, rotation, rope, 0);
    write_row(&a->pages, row_in_slot(&a->pages, a->slots[row], 0, 0), key);
}

static void latent_append(const void *args) {
    parallel_for(((const latent_append_args *)args)->rows, latent_append_task, args);
}
