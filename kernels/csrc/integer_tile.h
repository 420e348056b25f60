// Multiplies activations of 8 bits by integer codes.
//
// A block's sum is an integer, and so exact in any order. Each output then adds up its blocks in
// order, whichever tile computes it.

// A sum that starts from these bits reads as a float that is so much larger, with no conversion.
#define SUM_BASE 0x1.8p23f

// One row's activations for one block of columns. Their codes follow.
typedef struct {
    int32_t start;       // SUM_BASE's bits, less what the weights' zero adds to the sum
    float scale, unbase; // unbase is -SUM_BASE * scale, exactly
    float minus_total;   // of the activations, as rounded. It multiplies the offset
} staged_block;

#define CHUNK 256 // columns at a time, whose codes and factors stay in the first-level cache
#define CHUNK_BLOCKS (CHUNK / HALF_UNIT)

// sums[rows][GROUP_OUTPUTS] += x . weight, over one chunk
typedef struct {
    _Alignas(64) block_values scales[2 * CHUNK_BLOCKS]; // for each block, and then its offsets
    bool has_offsets;
    const char *codes;
    strided_rows out;              // where the sums go after the last chunk. Null before it
    int64_t x_stride;              // in bytes
    uint64_t halves, block_halves; // half units in all, and in a block: a power of two
    int64_t run_steps;             // of SMALL_BYTES, that 16 bits can sum. They divide a block
    const char *prefetch;
    int64_t prefetches, prefetch_step; // with each half unit, or in `short_tile` each block
} integer_product;

#ifdef VEC_DOT_BYTES
#define STEPS_TOGETHER 1
#define INTEGER_VECTORS(rows) (LANES == 4 && (rows) <= 2 ? 8 : 4)
#else
#define STEPS_TOGETHER HALF_STEPS
#define INTEGER_VECTORS(rows)                                                                      \
    ((rows) <= 2 ? MIN(GROUP_VECTORS, 8) / (rows) : ACCUMULATORS > 12 ? 2 : 1)
#endif
#define INTEGER_ROWS 6

// Beside the encodings: codes of up to 6 bits, expanded to a byte each.
enum { SMALL_BYTES = FP8_CODES + 1 };
#define SHORT_VECTORS (ACCUMULATORS / INTEGER_ROWS)

// Where a dot product takes the weights as signed, bytes that could pass 127 are lowered by this.
INLINE int lowering(int code) {
#if defined(SIGNED_DOT) || defined(VEC_DOT_BYTE_PAIRS)
    if (code == INT8_CODES) return 128;
#endif
    (void)code;
    return 0;
}

#ifdef VEC_DOT_BYTE_PAIRS
typedef int16_t svec __attribute__((vector_size(LANES * 4)));

INLINE ivec add_halves(svec sum) {
    return (ivec)VEC_DOT_HALVES(sum, (ivec){EACH_LANE(SAME, 0x10001)});
}

// Of so many steps that 16 bits can hold their sum.
INLINE ivec short_dot(const uvec *codes, const ivec *x, int steps) {
    svec sum = (svec)VEC_DOT_BYTE_PAIRS(codes[0], x[0]);
    UNROLL for (int s = 1; s < steps; s++) sum += (svec)VEC_DOT_BYTE_PAIRS(codes[s], x[s]);
    return add_halves(sum);
}
#endif

INLINE ivec add_steps(ivec sum, const uvec codes[STEPS_TOGETHER], const ivec x[STEPS_TOGETHER],
                      encoding code) {
    (void)code;
#if defined(VEC_DOT_BYTES)
    VEC_DOT_BYTES(sum, codes[0], x[0]);
    return sum;
#elif defined(VEC_DOT_BYTE_PAIRS)
    if (bits_in(code) <= 5) return sum + short_dot(codes, x, 4);
    if (bits_in(code) == 6) return sum + short_dot(codes, x, 2) + short_dot(codes + 2, x + 2, 2);
    // Two products fit in 16 bits only once the weights' signs have moved to the activations.
    UNROLL for (int s = 0; s < HALF_STEPS; s++) {
        sum += add_halves((svec)VEC_DOT_BYTE_PAIRS(VEC_ABS_BYTES(codes[s]),
                                                   VEC_NEGATE_WHERE(x[s], codes[s])));
        __asm__("" : "+v"(sum)); // or GCC makes every product first, and spills them
    }
    return sum;
#else
    for (int s = 0; s < STEPS_TOGETHER; s++)
        for (int bit = 0; bit < 32; bit += 8)
            sum += (ivec)(codes[s] >> bit & 0xff) * (int8_t)(x[s][0] >> bit);
    return sum;
#endif
}

INLINE ivec splat_word(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return (ivec){EACH_LANE(SAME, word)};
}

INLINE vec scaled_sum(ivec sum, const staged_block *x) {
#ifdef VEC_FMA
    return multiply_add((vec)sum, splat(x->scale), splat(x->unbase));
#else
    return ((vec)sum - SUM_BASE) * x->scale;
#endif
}

INLINE void add_scaled(float *out, ivec sums[INTEGER_ROWS][8], const char *x, int64_t x_stride,
                       const float *scales, const float *offsets, int rows, int vectors) {
    vec held[8];
    UNROLL for (int v = 0; v < vectors; v++) held[v] = load(scales + v * LANES);
    UNROLL for (int r = 0; r < rows; r++, x += x_stride) {
        const staged_block own = *(const staged_block *)x;
        UNROLL for (int v = 0; v < vectors; v++) {
            float *at = out + r * GROUP_OUTPUTS + v * LANES;
            vec total = multiply_add(scaled_sum(sums[r][v], &own), held[v], load(at));
            if (offsets)
                total = multiply_add(load(offsets + v * LANES), splat(own.minus_total), total);
            store(at, total);
        }
    }
}

// Scales the sums of one block, and adds them to `out`.
INLINE void finish_block(const integer_product *p, float *out, ivec sums[INTEGER_ROWS][8],
                         const char *x, const float *scales, int rows, int vectors) {
    __asm__("" : "+r"(out), "+r"(scales)); // or GCC keeps every sum's address on the stack
    const float *offsets = scales + CHUNK_BLOCKS * GROUP_OUTPUTS;
    if (p->has_offsets) add_scaled(out, sums, x, p->x_stride, scales, offsets, rows, vectors);
    else add_scaled(out, sums, x, p->x_stride, scales, NULL, rows, vectors);
}

INLINE const char *prefetch_codes(const integer_product *p, const char *next) {
    int64_t left = p->prefetches;
    do prefetch_again(next, PREFETCHED_BYTES), prefetch_ahead(next), next += p->prefetch_step;
    while (--left);
    return next;
}

// STEPS_TOGETHER steps, of so many vectors from the `first` on.
INLINE void add_products(ivec sums[INTEGER_ROWS][8], int first, int vectors, const char *codes,
                         uint64_t half, int step, const char *x, int64_t x_stride, int rows,
                         encoding code) {
    uvec held[8][STEPS_TOGETHER];
    UNROLL for (int v = first; v < first + vectors; v++)
        UNROLL for (int s = 0; s < STEPS_TOGETHER; s++)
            held[v][s] = step_codes(codes + v * sizeof(vec), code, half, step + s) ^
                         EACH_BYTE(lowering(code));
    UNROLL for (int r = 0; r < rows; r++) {
        ivec inputs[STEPS_TOGETHER];
        UNROLL for (int s = 0; s < STEPS_TOGETHER; s++)
            inputs[s] = splat_word(x + r * x_stride + 4 * (step + s));
        UNROLL for (int v = first; v < first + vectors; v++)
            sums[r][v] = add_steps(sums[r][v], held[v], inputs, code);
    }
}

// `rows` and `code` are constants wherever this is inlined.
INLINE void integer_tile(integer_product *p, float *out, const char *x, int first, int rows,
                         encoding code) {
    const int vectors = INTEGER_VECTORS(rows);
    const int64_t stride = p->x_stride;
    const char *codes = p->codes + 4 * first, *prefetch = p->prefetch;
    const float *scales = p->scales[0] + first;
    uint64_t half = 0;
    do {
        const char *const head = x;
        ivec sums[INTEGER_ROWS][8];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat_word(head + r * stride);
        x += sizeof(staged_block);

        do {
            prefetch = prefetch_codes(p, prefetch);
            UNROLL for (int step = 0; step < HALF_STEPS; step += STEPS_TOGETHER) {
                // The shorter side of the tile is the one held in registers.
                const int together = STEPS_TOGETHER > 1 && rows <= 2 ? 1 : vectors;
                UNROLL for (int v = 0; v < vectors; v += together)
                    add_products(sums, v, together, codes, half, step, x, stride, rows, code);
            }
            x += HALF_UNIT;
        } while (++half & (p->block_halves - 1));

        finish_block(p, out, sums, head, scales, rows, vectors);
        scales += GROUP_OUTPUTS;
    } while (half < p->halves);
    p->prefetch = prefetch;
}

typedef void integer_tile_function(integer_product *p, float *out, const char *x, int first);
#define DEFINE_CODES_TILE(code, rows, call)                                                        \
    static void tile_##code##_##rows(integer_product *p, float *out, const char *x, int first) {   \
        call;                                                                                      \
    }
#define DEFINE_INTEGER_TILE(code, rows)                                                            \
    DEFINE_CODES_TILE(code, rows, integer_tile(p, out, x, first, rows, code))
#define EACH_INTEGER_TILE(X)                                                                       \
    EACH_HEIGHT(X, INT4_CODES) EACH_HEIGHT(X, INT5_CODES) EACH_HEIGHT(X, INT6_CODES)               \
    EACH_HEIGHT(X, INT8_CODES) EACH_HEIGHT(X, FP4_CODES)

EACH_INTEGER_TILE(DEFINE_INTEGER_TILE)

// What codes of under 8 bits are multiplied as, once they have a byte each.
#ifdef VEC_DOT_BYTE_PAIRS
#define EXPANDED SMALL_BYTES
#include "short_tile.h"
#else
#define EXPANDED INT8_CODES
#define EACH_SHORT_TILE(X)
#endif

static integer_tile_function *const integer_tiles[][7] = {
    EACH_INTEGER_TILE(TILE_ENTRY) EACH_SHORT_TILE(TILE_ENTRY)};

INLINE int tile_vectors(int rows, int code) {
    return code == SMALL_BYTES ? SHORT_VECTORS : INTEGER_VECTORS(rows);
}

// Every pass over a chunk's codes fetches its share of the next ones, so memory stays busy.
INLINE void share_prefetches(integer_product *p, int rows, int code, uint32_t half_bytes) {
    const int tiles = CEIL_DIV(rows, INTEGER_ROWS);
    const uint32_t passes = tiles * GROUP_VECTORS / tile_vectors(rows / tiles, code);
    const uint32_t turn_bytes = half_bytes * (code == SMALL_BYTES ? p->block_halves : 1);
    const uint32_t share = CEIL_DIV(turn_bytes, passes);
    p->prefetches = CEIL_DIV(share, PREFETCHED_BYTES);
    p->prefetch_step = CEIL_DIV(share, (uint32_t)p->prefetches);
}

static void multiply_integers(integer_product *p, block_values *sums, const char *x, int rows,
                              int code) {
    const int tiles = CEIL_DIV(rows, INTEGER_ROWS), even = rows / tiles, extra = rows % tiles;
    for (int t = 0, row = 0; t < tiles; t++) {
        const int height = even + (t < extra);
        for (int r = row; p->out.data && r < row + height; r++)
            for (int i = 0; i < GROUP_OUTPUTS; i += 16) prefetch_line(row_of(p->out, r) + i);
        for (int first = 0; first < GROUP_OUTPUTS; first += tile_vectors(height, code) * LANES)
            integer_tiles[code][height](p, sums[row] + first, x + row * p->x_stride, first);
        for (int r = row; p->out.data && r < row + height; r++)
            memcpy(row_of(p->out, r), sums[r], sizeof *sums);
        row += height;
    }
}
