// Finds SPAN positions of one head in the pages, and lays them out for `multiply`.
//
// A strip of SPAN columns is laid out at a time, so that it stays in the first-level cache at any
// width. Each strip prefetches a share of the next span, partly while it is gathered and partly
// while it is multiplied, so that memory stays busy throughout.

#define SPAN (PANEL * PANEL_GROUP)
#define QUARTER (SPAN / 4)

// Positions outside first..stop may hold anything. They point at the first position instead.
typedef struct {
    int first, stop;
    const char *keys[SPAN];
    const float *scales[SPAN];
} span;

typedef float strip[SPAN][SPAN];

// A span's cache lines. Its quarters take turns, as memory serves several pages faster than one.
typedef struct {
    const span *span;
    const char **lines; // followed by SPAN harmless ones
    int64_t count, fetched, per_gather;
} fetch_list;

INLINE int64_t fetch_list_capacity(const kv_pages *pages) {
    // Each row and each scale may straddle a line.
    return SPAN * (1 + 2 * (pages->width * size_of(pages->dtype) / CACHE_LINE + 4));
}

// Puts them in every fourth place from `lines` on, and returns the place after them.
INLINE const char **list_lines(const char **lines, const void *start, int64_t bytes) {
    const int64_t skew = (uintptr_t)start % CACHE_LINE, count = CEIL_DIV(skew + bytes, CACHE_LINE);
    for (int64_t i = 0; i < count; i++) lines[4 * i] = (const char *)start - skew + i * CACHE_LINE;
    return lines + 4 * count;
}

// The next `count` lines, which the caller undertakes to prefetch.
INLINE const char *const *take_lines(fetch_list *list, int64_t count) {
    const char *const *taken = list->lines + list->fetched;
    list->fetched = MIN(list->fetched + count, list->count);
    return taken;
}

// What goes with gathering LANES positions of a strip.
INLINE void prefetch_share(fetch_list *list) {
    const int64_t count = MIN(list->per_gather, list->count - list->fetched);
    const char *const *lines = take_lines(list, count);
    for (int64_t i = 0; i < count; i++) prefetch_line(lines[i]);
}

// From a key to its value, which is in the last plane and may be the key itself.
INLINE int64_t value_offset(const kv_pages *pages) {
    return (pages->planes - 1) * pages->strides.plane * size_of(pages->dtype);
}

INLINE int64_t value_scale_offset(const kv_pages *pages) {
    return (pages->planes - 1) * pages->scale_strides.plane;
}

INLINE page_row value_at(const kv_pages *pages, const span *s, int at) {
    return (page_row){(char *)s->keys[at] + value_offset(pages),
                      pages->scales ? (float *)s->scales[at] + value_scale_offset(pages) : NULL};
}

// Once the positions first..stop are located, and each quarter's lines are listed up to its end.
INLINE void finish_span(span *s, fetch_list *list, const char **ends[4], int64_t width,
                        int64_t value_width) {
    const int from = s->first, to = s->stop;
    for (int at = 0; at < from; at++) s->keys[at] = s->keys[from], s->scales[at] = s->scales[from];
    for (int at = to; at < SPAN; at++) s->keys[at] = s->keys[from], s->scales[at] = s->scales[from];

    list->span = s, list->count = list->fetched = 0;
    for (int i = 0; i < 4; i++) list->count = MAX(list->count, ends[i] - list->lines - i);
    for (int i = 0; i < 4; i++)
        for (; ends[i] < list->lines + list->count + SPAN; ends[i] += 4) *ends[i] = (const char *)s;
    const int64_t strips = CEIL_DIV(width, SPAN) + CEIL_DIV(value_width, SPAN);
    const int64_t left_to_gathers = MAX(0, list->count - width - value_width);
    list->per_gather = CEIL_DIV(left_to_gathers, strips * (SPAN / LANES));
}

// The span that starts at `start`, cut to the positions first..last.
static void locate_span(span *s, fetch_list *list, const attention_args *a, const int32_t *blocks,
                        int64_t head, int64_t start, int64_t first, int64_t last) {
    const kv_pages *pages = &a->pages;
    const int from = s->first = MAX(first - start, 0), to = s->stop = MIN(SPAN, last + 1 - start);
    const int64_t row_bytes = pages->width * size_of(pages->dtype), size = pages->block_size;
    int64_t block = (start + from) / size, token = (start + from) % size;
    const char **ends[4] = {list->lines, list->lines + 1, list->lines + 2, list->lines + 3};
    for (int at = from, count; at < to; at += count, token += count) {
        if (token == size) block++, token = 0;
        const page_row row = row_at(pages, blocks[block], head, 0, token);
        const char ***end = ends + at / QUARTER;
        count = MIN(MIN(to - at, size - token), QUARTER - at % QUARTER);
        for (int64_t i = 0; i < count; i++) s->keys[at + i] = row.data + i * row_bytes;
        for (int64_t i = 0; row.scale && i < count; i++) s->scales[at + i] = row.scale + i;
        for (int64_t plane = 0; plane < MIN(pages->planes, 2); plane++) {
            const page_row run = plane ? value_at(pages, s, at) : row;
            *end = list_lines(*end, run.data, count * row_bytes);
            if (run.scale) *end = list_lines(*end, run.scale, count * sizeof(float));
        }
    }
    finish_span(s, list, ends, pages->width, a->value_width);
}

// `offset` is in bytes, and `count` in words.
INLINE void transpose_keys(float *out, const span *s, int at, int64_t offset, int64_t count,
                           dtype type) {
    vec square[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        square[i] = widen_some(s->keys[at + i] + offset, count, type);
        if (is_scaled(type)) square[i] *= *s->scales[at + i];
    }
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) store(out + i * SPAN, square[i]);
}

// As [word][position].
NOINLINE void gather_keys(strip out, const span *s, fetch_list *ahead, int64_t offset,
                          int64_t count, dtype word_type) {
    for (int at = s->first / LANES * LANES; at < s->stop; at += LANES) {
        prefetch_share(ahead);
        for (int64_t word = 0; word < count; word += LANES) {
            const int64_t from = offset + word * size_of(word_type), left = count - word;
            if (left < LANES) transpose_keys(&out[word][at], s, at, from, left, word_type);
            else WITH_CONSTANT_DTYPE(word_type, type,
                                     transpose_keys(&out[word][at], s, at, from, LANES, type))
        }
    }
}

INLINE void gather_values_as(strip out, const kv_pages *pages, const span *s, fetch_list *ahead,
                             int64_t column, int64_t count, dtype type) {
    const int64_t offset = value_offset(pages) + column * size_of(type);
    const int64_t scale_offset = value_scale_offset(pages);
    for (int at = s->first, stop = s->stop; at < stop; at++) {
        if (at % LANES == 0) prefetch_share(ahead);
        widen_row(out[at], s->keys[at] + offset, count, type,
                  is_scaled(type) ? s->scales[at][scale_offset] : 1);
    }
}

// As [position][column].
NOINLINE void gather_values(strip out, const kv_pages *pages, const span *s, fetch_list *ahead,
                            int64_t column, int64_t count) {
    WITH_CONSTANT_DTYPE(pages->dtype, type, {
        if (count == SPAN) gather_values_as(out, pages, s, ahead, column, SPAN, type);
        else gather_values_as(out, pages, s, ahead, column, count, type);
    })
}

// scores[rows][SPAN] = queries . keys
static void score_span(float *scores, strided_rows queries, int64_t rows, const kv_pages *pages,
                       const span *s, fetch_list *ahead, strip keys) {
    // Keys are transposed as four-byte words: bfloat16 pairs as they are stored, or else float32.
    const bool pairs = pages->dtype == BFLOAT16 && pages->width % 2 == 0;
    for (int64_t column = 0; column < pages->width; column += SPAN) {
        const int64_t count = MIN(SPAN, pages->width - column);
        gather_keys(keys, s, ahead, column * size_of(pages->dtype), pairs ? count / 2 : count,
                    pairs ? FLOAT32 : pages->dtype);
        multiply(&(product){.x = queries.data + column, .x_stride = queries.stride, .rows = rows,
                            .depth = count, .weight = (const char *)keys, .panels = PANEL_GROUP,
                            .panel_bytes = PANEL * 4, .step_bytes = SPAN * 4,
                            .out = scores, .out_stride = SPAN, .resume = column > 0,
                            .upcoming = take_lines(ahead, count)},
                 pairs ? BFLOAT16 : FLOAT32);
    }
}

// sums[rows][width] += weights[rows][SPAN] . values, leaving out the positions in `faulty`.
static void add_values(strided_rows sums, const float *weights, int64_t rows, int64_t width,
                       const kv_pages *pages, const span *s, fetch_list *ahead, uint64_t faulty,
                       strip values) {
    const int64_t count = s->stop - s->first;
    for (int64_t column = 0; column < width; column += SPAN) {
        gather_values(values, pages, s, ahead, column, MIN(SPAN, width - column));
        for (uint64_t left = faulty; left; left &= left - 1)
            memset(values[__builtin_ctzll(left)], 0, sizeof *values);
        multiply(&(product){.x = weights + s->first, .x_stride = SPAN, .rows = rows, .depth = count,
                            .weight = (const char *)values[s->first], .panels = PANEL_GROUP,
                            .panel_bytes = PANEL * 4, .step_bytes = SPAN * 4,
                            .out = sums.data + column, .out_stride = sums.stride, .resume = true,
                            .upcoming = take_lines(ahead, count)},
                 FLOAT32);
    }
}
