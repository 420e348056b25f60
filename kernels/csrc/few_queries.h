// For a few queries, laying a span out takes longer than multiplying it. So these compute the same
// sums as span.h, in the same order, straight from bfloat16 pages.

#define FEW_QUERIES 4

#define COUNT_CASE(...) CONSTANT_CASE(int, __VA_ARGS__)
#define WITH_CONSTANT_COUNT(count, ...)                                                            \
    switch (count) {                                                                               \
        COUNT_CASE(1, __VA_ARGS__) COUNT_CASE(2, __VA_ARGS__) COUNT_CASE(3, __VA_ARGS__)           \
        COUNT_CASE(4, __VA_ARGS__)                                                                 \
    }

INLINE bool are_few(int64_t queries, const attention_args *a) {
    return queries <= FEW_QUERIES && a->pages.dtype == BFLOAT16 && a->pages.width % SPAN == 0 &&
           a->value_width % SPAN == 0;
}

// As many of the next span's lines as reading that many bytes of this one is worth.
INLINE void prefetch_for(fetch_list *ahead, int bytes) {
    const char *const *lines = take_lines(ahead, CEIL_DIV(bytes, CACHE_LINE));
    UNROLL for (int i = 0; i < CEIL_DIV(bytes, CACHE_LINE); i++) prefetch_line(lines[i]);
}

INLINE void score_few_as(float *scores, strided_rows queries, int rows, int64_t width,
                         int64_t offset, const span *s, fetch_list *ahead) {
    for (int at = s->first / LANES * LANES; at < s->stop; at += LANES) {
        vec sums[FEW_QUERIES] = {0};
        for (int64_t column = 0; column < width; column += 2 * LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = load(s->keys[at + i] + 2 * column);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) {
                if (i % 4 == 0) prefetch_for(ahead, 4 * sizeof(vec));
                prefetch_again(s->keys[at + i] + offset + 2 * column, sizeof(vec));
                const vec even = (vec)((uvec)square[i] << 16);
                const vec odd = (vec)((uvec)square[i] & 0xffff0000);
                UNROLL for (int r = 0; r < rows; r++) {
                    const float *pair = row_of(queries, r) + column + 2 * i;
                    sums[r] = multiply_add(splat(pair[0]), even, sums[r]);
                    sums[r] = multiply_add(splat(pair[1]), odd, sums[r]);
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++) store(scores + r * SPAN + at, sums[r]);
    }
}

NOINLINE void score_few(float *scores, strided_rows queries, int64_t count, const kv_pages *pages,
                        const span *s, fetch_list *ahead) {
    const int64_t width = pages->width, offset = value_offset(pages);
    fetch_list own = *ahead; // so that it can stay in registers
    WITH_CONSTANT_COUNT(count, rows, score_few_as(scores, queries, rows, width, offset, s, &own))
    *ahead = own;
}

INLINE void add_few_values_as(strided_rows out, const float *weights, int rows, int64_t width,
                              int64_t offset, const span *s, fetch_list *ahead) {
    const int vectors = ACCUMULATORS >= 4 * rows ? 4 : 2;
    for (int64_t column = 0; column < width; column += vectors * LANES) {
        vec sums[FEW_QUERIES][4];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = load(row_of(out, r) + column + v * LANES);
        for (int at = s->first; at < s->stop; at++) {
            prefetch_for(ahead, vectors * LANES * 2);
            prefetch_again(ahead->span->keys[at] + 2 * column, vectors * LANES * 2);
            UNROLL for (int v = 0; v < vectors; v++) {
                const vec value = widen(s->keys[at] + offset + 2 * (column + v * LANES), BFLOAT16);
                UNROLL for (int r = 0; r < rows; r++)
                    sums[r][v] = multiply_add(splat(weights[r * SPAN + at]), value, sums[r][v]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                store(row_of(out, r) + column + v * LANES, sums[r][v]);
    }
}

NOINLINE void add_few_values(strided_rows sums, const float *weights, int64_t count, int64_t width,
                             const kv_pages *pages, const span *s, fetch_list *ahead) {
    const int64_t offset = value_offset(pages);
    fetch_list own = *ahead;
    WITH_CONSTANT_COUNT(count, rows, add_few_values_as(sums, weights, rows, width, offset, s, &own))
    *ahead = own;
}
