// Finds, reads, writes and copies the rows of pages.

#define COPY_TASK_TOKENS 64
#define STREAMED_COPY_BYTES (1 << 20) // a larger copy would not stay in a core's own cache

// One token's row in one page.
typedef struct {
    char *data;
    float *scale; // null unless the dtype is scaled
} page_row;

INLINE int64_t offset_of(const page_strides *strides, int64_t block, int64_t head, int64_t plane) {
    return block * strides->block + head * strides->head + plane * strides->plane;
}

INLINE page_row row_at(const kv_pages *pages, int64_t block, int64_t head, int64_t plane,
                       int64_t token) {
    int64_t element = offset_of(&pages->strides, block, head, plane) + token * pages->width;
    int64_t scale = offset_of(&pages->scale_strides, block, head, plane) + token;
    return (page_row){(char *)pages->data + element * size_of(pages->dtype),
                      pages->scales ? pages->scales + scale : NULL};
}

INLINE page_row row_in_slot(const kv_pages *pages, int64_t slot, int64_t head, int64_t plane) {
    return row_at(pages, slot / pages->block_size, head, plane, slot % pages->block_size);
}

INLINE page_row next_row(const kv_pages *pages, page_row row) {
    return (page_row){row.data + pages->width * size_of(pages->dtype),
                      row.scale ? row.scale + 1 : NULL};
}

// `target` has room for a whole number of vectors.
static void read_row(float *target, const kv_pages *pages, page_row row) {
    WITH_CONSTANT_DTYPE(pages->dtype, type,
                        widen_row(target, row.data, pages->width, type,
                                  is_scaled(type) ? *row.scale : 1))
}

static void write_row(const kv_pages *pages, page_row row, const float *source) {
    float scale = 1;
    WITH_CONSTANT_DTYPE(pages->dtype, type,
                        scale = narrow_row(row.data, source, pages->width, type))
    if (row.scale) *row.scale = scale;
}

// The same bytes of the next plane, which a copy comes to next. The hardware's own prefetching
// stops at every 4 KiB.
INLINE void prefetch_next_plane(const kv_pages *pages, const char *start, int64_t bytes) {
    start += pages->strides.plane * size_of(pages->dtype);
    for (int64_t i = 0; i < bytes; i += CACHE_LINE) prefetch_line(start + i);
}

// A large copy writes whole lines around the caches, which saves reading them first.
static void copy_bytes(const copy_tokens_args *a, char *target, const char *source, int64_t bytes) {
#ifdef VEC_STREAM
    const kv_pages *pages = &a->source;
    const int64_t rows = a->tokens * pages->heads * pages->planes;
    if (rows * pages->width * size_of(pages->dtype) >= STREAMED_COPY_BYTES &&
        ((uintptr_t)target | bytes) % CACHE_LINE == 0) {
        const char *next_plane = source + pages->strides.plane * size_of(pages->dtype);
        for (int64_t i = 0; i < bytes; i += sizeof(vec)) {
            prefetch_line(next_plane + i);
            VEC_STREAM((float *)(target + i), load(source + i));
        }
        return;
    }
#endif
    (void)a;
    memcpy(target, source, bytes);
}

// Copies rows that are adjacent on both sides.
static void copy_run(const copy_tokens_args *a, page_row from, page_row to, int64_t tokens) {
    const kv_pages *source = &a->source, *target = &a->target;
    const int64_t row_bytes = source->width * size_of(source->dtype);
    if (source->dtype == target->dtype) {
        copy_bytes(a, to.data, from.data, tokens * row_bytes);
        if (to.scale) memcpy(to.scale, from.scale, tokens * sizeof(float));
        return;
    }
    float *widened = thread_scratch(ROUND_UP(source->width, LANES) * sizeof(float));
    for (; tokens--; from = next_row(source, from), to = next_row(target, to)) {
        prefetch_next_plane(source, from.data, row_bytes);
        prefetch_next_plane(target, to.data, target->width * size_of(target->dtype));
        read_row(widened, source, from);
        write_row(target, to, widened);
    }
}

static void copy_tokens_task(const void *args, int64_t task) {
    const copy_tokens_args *a = args;
    const kv_pages *source = &a->source, *target = &a->target;
    const int64_t head = task % source->heads, start = task / source->heads * COPY_TASK_TOKENS;
    const int64_t stop = MIN(start + COPY_TASK_TOKENS, a->tokens);
    for (int64_t i = start, run; i < stop; i += run) {
        const int64_t from = a->source_slots[i], to = a->target_slots[i];
        run = 1;
        if (to < 0) continue;
        const int64_t room = MIN(source->block_size - from % source->block_size,
                                 target->block_size - to % target->block_size);
        for (; run < MIN(room, stop - i); run++)
            if (a->source_slots[i + run] != from + run || a->target_slots[i + run] != to + run)
                break;
        for (int64_t plane = 0; plane < source->planes; plane++)
            copy_run(a, row_in_slot(source, from, head, plane),
                     row_in_slot(target, to, head, plane), run);
    }
#ifdef VEC_STREAM
    _mm_sfence(); // or other threads might not see the streamed lines yet
#endif
}

static void copy_tokens(const void *args) {
    const copy_tokens_args *a = args;
    parallel_for(CEIL_DIV(a->tokens, COPY_TASK_TOKENS) * a->source.heads, copy_tokens_task, a);
}
