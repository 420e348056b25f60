// Stores the rows of a matrix side by side, word by word, as the products read them.

INLINE uint32_t *first_word(const interleave_args *a, int64_t row) {
    const int64_t place = a->places[row];
    return a->out + place / a->height * a->depth * a->height + place % a->height;
}

// A panel's worth of rows, so that it writes whole cache lines.
static void interleave_task(const void *args, int64_t task) {
    const interleave_args *a = args;
    const int64_t first = task * PANEL, rows = MIN(PANEL, a->rows - first), height = a->height;
    uint32_t *const out = first_word(a, first);
    bool are_neighbours = rows == PANEL;
    for (int r = 1; r < rows; r++) are_neighbours &= first_word(a, first + r) == out + r;

    const int64_t in_squares = are_neighbours ? a->width / LANES * LANES : 0;
    for (int64_t word = 0; word < in_squares; word += LANES)
        for (int r = 0; r < PANEL; r += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = load(row_of(a->x, first + r + i) + word);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(out + (word + i) * height + r, square[i]);
        }
    for (int64_t row = first; row < first + rows; row++) {
        uint32_t *const own = first_word(a, row);
        for (int64_t word = in_squares; word < a->width; word++)
            memcpy(own + word * height, row_of(a->x, row) + word, sizeof *own);
    }
}

static void interleave(const void *args) {
    parallel_for(CEIL_DIV(((const interleave_args *)args)->rows, PANEL), interleave_task, args);
}
