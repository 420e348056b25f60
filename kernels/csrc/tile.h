// The one matrix product, used by linear layers and by both halves of attention.
//
// Each output is a single running sum over the inputs in order. That sum is the same whichever
// tile shape computes it, and whether or not it pauses in memory on the way.

#define PANEL_VECTORS (PANEL / LANES)
#define GROUP_OUTPUTS (PANEL_GROUP * PANEL)
// So many rows of the input stay in the second-level cache while weights stream past them.
#define BLOCK_ROWS 48
#define TILE_ROWS MIN(6, ACCUMULATORS / PANEL_VECTORS)

// A weight format beside the dtypes: bfloat16 pairs against inputs that are bfloat16 pairs too.
enum { BFLOAT16_DOT = FLOAT8_E8M0 + 1 };

// out[rows][panels * PANEL] (+)= x[rows][depth] . weight
typedef struct {
    const float *x;
    int64_t x_stride;
    const char *weight;
    int64_t panel_bytes, step_bytes; // from panel to panel; from input to input, or pair to pair
    float *out;
    int64_t out_stride;
    int64_t rows, panels, depth;
    bool resume; // add to `out`
    // What to prefetch: the same weights of the next panels, which after the last are those at
    // `following`; or else a line for each input, from a list.
    const char *following, *const *upcoming;
} product;

// What one output takes of a step's weights.
INLINE int lane_bytes(int format) { return format == FLOAT8_E4M3 ? 1 : format == FLOAT16 ? 2 : 4; }

// The v-th vector of one input's weights. `half` picks a member of a bfloat16 pair.
INLINE vec tile_weights(const char *weight, int64_t panel_bytes, int v, int format, int half) {
    const char *at =
        weight + v / PANEL_VECTORS * panel_bytes + v % PANEL_VECTORS * LANES * lane_bytes(format);
    if (format == BFLOAT16) return (vec)(half ? (uvec)load(at) & 0xffff0000 : (uvec)load(at) << 16);
    return widen(at, format == BFLOAT16_DOT ? FLOAT32 : format);
}

INLINE vec accumulate(vec sum, vec input, vec weights, int format) {
#ifdef VEC_DOT_BF16
    if (format == BFLOAT16_DOT) return VEC_DOT_BF16(sum, input, weights);
#endif
    (void)format;
#ifdef VEC_FMA_IN_PLACE
    VEC_FMA_IN_PLACE(sum, input, weights);
    return sum;
#else
    return multiply_add(input, weights, sum);
#endif
}

// One input's worth of products. The shorter side of the tile is the one held in registers.
INLINE void tile_step(vec sums[TILE_ROWS][ACCUMULATORS], const float *x, int64_t x_stride,
                      const char *weight, int64_t panel_bytes, int rows, int vectors, int format,
                      int half) {
    vec held[TILE_ROWS];
    if (vectors <= rows) {
        UNROLL for (int v = 0; v < vectors; v++)
            held[v] = tile_weights(weight, panel_bytes, v, format, half);
        UNROLL for (int r = 0; r < rows; r++) {
            vec input = splat(x[r * x_stride]);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = accumulate(sums[r][v], input, held[v], format);
        }
    } else {
        UNROLL for (int r = 0; r < rows; r++) held[r] = splat(x[r * x_stride]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vec weights = tile_weights(weight, panel_bytes, v, format, half);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][v] = accumulate(sums[r][v], held[r], weights, format);
        }
    }
}

// A block of outputs small enough to stay in registers. `rows`, `panels` and `format` are
// constants wherever this is inlined.
INLINE void tile(const product *p, int rows, int panels, int format, int64_t row, int64_t panel,
                 const char *prefetch, int64_t prefetch_step, bool listed) {
    const int vectors = panels * PANEL_VECTORS, inputs_per_step = format == BFLOAT16 ? 2 : 1;
    const int64_t x_stride = p->x_stride, panel_bytes = p->panel_bytes, step_bytes = p->step_bytes;
    const float *x = p->x + row * x_stride, *end = x + p->depth - (inputs_per_step - 1);
    const char *weight = p->weight + panel * panel_bytes;
    float *out = p->out + row * p->out_stride + panel * PANEL;
    const char *const *upcoming = p->upcoming;

    vec sums[TILE_ROWS][ACCUMULATORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = p->resume ? load(out + r * p->out_stride + v * LANES) : splat(0);

    for (; x < end; x += inputs_per_step, weight += step_bytes, prefetch += prefetch_step) {
        if (listed)
            UNROLL for (int i = 0; i < inputs_per_step; i++) prefetch_line(*upcoming++);
        else
            UNROLL for (int i = 0; i < panels; i++) prefetch_line(prefetch + i * panel_bytes);
        tile_step(sums, x, x_stride, weight, panel_bytes, rows, vectors, format, 0);
        if (format != BFLOAT16) continue;
        // Reloading the pair costs less than the registers that keeping it would take.
        __asm__("" : "+r"(weight), "+r"(x));
        tile_step(sums, x + 1, x_stride, weight, panel_bytes, rows, vectors, format, 1);
    }
    if (format == BFLOAT16 && p->depth % 2)
        tile_step(sums, x, x_stride, weight, panel_bytes, rows, vectors, format, 0);

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            store(out + r * p->out_stride + v * LANES, sums[r][v]);
}

// The most panels that fit in registers beside `rows` rows.
INLINE int tile_panels(int rows) {
    int fit = ACCUMULATORS / (rows * PANEL_VECTORS);
    return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// A short tile beside taller ones takes their width.
INLINE void tile_of_width(const product *p, int rows, int panels, int format, int64_t row,
                          int64_t panel, const char *prefetch, int64_t step, bool listed) {
    const int own = tile_panels(rows), taller = tile_panels(MIN(rows + 1, TILE_ROWS));
    if (own == taller || panels == own)
        tile(p, rows, own, format, row, panel, prefetch, step, listed);
    else tile(p, rows, taller, format, row, panel, prefetch, step, listed);
}

// A function per shape, so that each loop has all the registers to itself.
typedef void tile_function(const product *p, int64_t row, int64_t panel, int panels,
                           const char *prefetch, int64_t prefetch_step);
#define DEFINE_TILE(format, rows)                                                                  \
    static void tile_##format##_##rows(const product *p, int64_t row, int64_t panel, int panels,   \
                                       const char *prefetch, int64_t step) {                       \
        if (rows > TILE_ROWS) __builtin_trap();                                                    \
        if ((int)format <= BFLOAT16 && p->upcoming)                                                \
            tile_of_width(p, rows, panels, format, row, panel, prefetch, step, true);              \
        else tile_of_width(p, rows, panels, format, row, panel, prefetch, step, false);            \
    }
#define TILE_ENTRY(format, rows) [format][rows] = tile_##format##_##rows,
#define EACH_HEIGHT(X, format)                                                                     \
    X(format, 1) X(format, 2) X(format, 3) X(format, 4) X(format, 5) X(format, 6)
#define EACH_DTYPE_TILE(X)                                                                         \
    EACH_HEIGHT(X, FLOAT32) EACH_HEIGHT(X, BFLOAT16) EACH_HEIGHT(X, FLOAT16)                       \
    EACH_HEIGHT(X, FLOAT8_E4M3)
#ifdef VEC_DOT_BF16
#define EACH_TILE(X) EACH_DTYPE_TILE(X) EACH_HEIGHT(X, BFLOAT16_DOT)
#else
#define EACH_TILE(X) EACH_DTYPE_TILE(X)
#endif

EACH_TILE(DEFINE_TILE)
static tile_function *const tile_functions[][7] = {EACH_TILE(TILE_ENTRY)};

// `p->panels` is a multiple of PANEL_GROUP.
static void multiply(const product *p, int format) {
    // Rows are dealt evenly: a tile with few rows has too few sums to hide their latency.
    int tiles = CEIL_DIV(p->rows, TILE_ROWS), even = p->rows / tiles, extra = p->rows % tiles;
    int width = tile_panels(even + (extra > 0));
    int64_t steps = format == BFLOAT16 ? p->depth / 2 : p->depth;
    // Each tile fetches its share of the next weights, so memory stays busy throughout.
    int64_t prefetch_step = CEIL_DIV(p->step_bytes, tiles);

    for (int64_t panel = 0; panel < p->panels; panel += width) {
        const char *prefetch = p->weight + (panel + width) * p->panel_bytes;
        if (panel + width == p->panels && p->following) prefetch = p->following;
        for (int t = 0, row = 0; t < tiles; t++, prefetch += steps * prefetch_step) {
            int rows = even + (t < extra);
            tile_functions[format][rows](p, row, panel, width, prefetch, prefetch_step);
            row += rows;
        }
    }
}
