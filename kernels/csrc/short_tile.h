// A tile for many rows and SMALL_BYTES, where a dot product of bytes gives only 16 bits.
//
// The registers hold those 16-bit sums, which are widened after each run of steps. That leaves room
// for a wider tile than `integer_tile` has, with fewer loads and fewer widenings.

// The first step of a run starts the sums, and any other adds to them.
INLINE void short_step(svec sums[INTEGER_ROWS][SHORT_VECTORS], const char *codes, const char *x,
                       int64_t x_stride, int rows, bool starts) {
    vec held[SHORT_VECTORS];
    UNROLL for (int v = 0; v < SHORT_VECTORS; v++) held[v] = load(codes + v * sizeof(vec));
    UNROLL for (int r = 0; r < rows; r++) {
        const ivec input = splat_word(x + r * x_stride);
        UNROLL for (int v = 0; v < SHORT_VECTORS; v++) {
            const svec product = (svec)VEC_DOT_BYTE_PAIRS(held[v], input);
            sums[r][v] = starts ? product : sums[r][v] + product;
            __asm__ volatile("" : "+v"(sums[r][v])); // in this order, one spare register will do
        }
    }
}

INLINE void short_tile(integer_product *p, float *out, const char *x, int first, int rows) {
    const int64_t stride = p->x_stride;
    const char *codes = p->codes + 4 * first;
    const char *const end = codes + p->halves * HALF_STEPS * WORD_ROW;
    for (const float *scales = p->scales[0] + first; codes < end; scales += GROUP_OUTPUTS) {
        p->prefetch = prefetch_codes(p, p->prefetch);
        const char *const head = x;
        ivec sums[INTEGER_ROWS][8];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < SHORT_VECTORS; v++)
                sums[r][v] = splat_word(head + r * stride);
        x += sizeof(staged_block);
        const char *const block_end = x + p->block_halves * HALF_UNIT;
        do {
            const char *const run_end = x + 4 * p->run_steps;
            svec run[INTEGER_ROWS][SHORT_VECTORS];
            short_step(run, codes, x, stride, rows, true);
            codes += WORD_ROW, x += 4;
            do short_step(run, codes, x, stride, rows, false);
            while (codes += WORD_ROW, (x += 4) != run_end);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < SHORT_VECTORS; v++) {
                    sums[r][v] += add_halves(run[r][v]);
                    __asm__ volatile("" : "+m"(sums[r][v]));
                }
        } while (x != block_end);
        finish_block(p, out, sums, head, scales, rows, SHORT_VECTORS);
    }
}

#define DEFINE_SHORT_TILE(code, rows)                                                              \
    DEFINE_CODES_TILE(code, rows, short_tile(p, out, x, first, rows))
#define EACH_SHORT_TILE(X) EACH_HEIGHT(X, SMALL_BYTES)
EACH_SHORT_TILE(DEFINE_SHORT_TILE)
