// Rotates queries and keys by position, and appends keys and values to their pages.

INLINE void rotate_head(float *restrict out, const float *head, const float *norm,
                        const float *rotation, int64_t head_dim, float eps) {
    float normed[MAX_HEAD_DIM];
    if (norm) {
        rms_norm(normed, head, norm, head_dim, eps);
        head = normed;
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
    const float *queries = a->qkv + row * a->qkv_stride;
    const float *keys = queries + a->query_heads * dim, *values = keys + pages->heads * dim;
    const float *rotation = a->rotations + a->positions[row] * dim;

    for (int64_t head = 0; head < a->query_heads; head++)
        rotate_head(a->queries + (row * a->query_heads + head) * dim, queries + head * dim,
                    a->query_norm, rotation, dim, a->eps);

    for (int64_t head = 0; slot >= 0 && head < pages->heads; head++) {
        float key[MAX_HEAD_DIM];
        rotate_head(key, keys + head * dim, a->key_norm, rotation, dim, a->eps);
        write_row(pages, row_in_slot(pages, slot, head, 0), key);
        write_row(pages, row_in_slot(pages, slot, head, 1), values + head * dim);
    }
}

static void rope_append(const void *args) {
    parallel_for(((const rope_append_args *)args)->rows, rope_append_task, args);
}
