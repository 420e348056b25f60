// Vectors of LANES floats, and the arithmetic that several ops share.

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#if defined(__clang__)
#define UNROLL PRAGMA(clang loop unroll(full))
#else
#define UNROLL PRAGMA(GCC unroll 16)
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#define CACHE_LINE 64

// A case that runs the statement with `constant` standing for its value, to specialise it.
#define CONSTANT_CASE(type, value, constant, ...)                                                  \
    case value: {                                                                                  \
        const type constant = value;                                                               \
        __VA_ARGS__;                                                                               \
    } break;

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t __attribute__((may_alias)) half_bits;

// {F(0, x), F(1, x), ...}, one entry per lane.
#define FOUR_LANES(F, x, i) F(i, x), F(i + 1, x), F(i + 2, x), F(i + 3, x)
#if LANES == 4
#define EACH_LANE(F, x) FOUR_LANES(F, x, 0)
#elif LANES == 8
#define EACH_LANE(F, x) FOUR_LANES(F, x, 0), FOUR_LANES(F, x, 4)
#else
#define EACH_LANE(F, x)                                                                            \
    FOUR_LANES(F, x, 0), FOUR_LANES(F, x, 4), FOUR_LANES(F, x, 8), FOUR_LANES(F, x, 12)
#endif
#define SAME(lane, x) (x)
#define COUNTING(lane, x) ((x) + (lane))

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE vec splat(float x) { return (vec){EACH_LANE(SAME, x)}; }

INLINE vec load(const void *source) {
    vec v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store(void *target, vec v) { memcpy(target, &v, sizeof v); }

INLINE void prefetch_line(const void *address) {
    __builtin_prefetch(address, 0, 2);
    __asm__ volatile(""); // or GCC may delete a loop that does nothing else
}

// For a reader that goes straight on, to call once for every PREFETCHED_BYTES. Memory serves
// several pages faster than one, so it fetches the next four pages side by side.
#define PAGE_BYTES 4096
#define PREFETCHED_BYTES 256
INLINE void prefetch_ahead(const void *reader) {
    const uintptr_t within = (uintptr_t)reader % (4 * PAGE_BYTES);
    const char *first = (const char *)reader - within + 4 * PAGE_BYTES + within / 4;
    UNROLL for (int page = 0; page < 4; page++) prefetch_line(first + page * PAGE_BYTES);
}

INLINE bool is_amd(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// For lines that were prefetched from afar, and will be read soon. AMD's cores read a third faster
// if they are asked again, in order.
INLINE void prefetch_again(const char *start, int bytes) {
    if (!is_amd()) return;
    UNROLL for (int at = 0; at < bytes; at += CACHE_LINE) prefetch_line(start + at);
}

// Up to `count` floats, with `fill` in the lanes beyond them. A row's tail takes the same
// arithmetic as its body this way.
INLINE vec load_some(const float *source, int64_t count, float fill) {
    if (count >= LANES) return load(source);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? source[i] : fill;
    return load(lanes);
}

INLINE void store_some(float *target, int64_t count, vec v) {
    if (count >= LANES) return store(target, v);
    float lanes[LANES];
    store(lanes, v);
    memcpy(target, lanes, count * sizeof(float));
}

INLINE vec multiply_add(vec a, vec b, vec c) {
#ifdef VEC_FMA
    return VEC_FMA(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// Keeps `best` where `candidate` is NaN.
INLINE vec larger(vec best, vec candidate) {
#ifdef VEC_MAX
    return VEC_MAX(candidate, best);
#else
    return choose(candidate > best, candidate, best);
#endif
}

INLINE ivec larger_words(ivec a, ivec b) { return (ivec)choose(a > b, (vec)a, (vec)b); }

INLINE bool any_lane_above(vec v, float bound) {
#ifdef VEC_ANY_ABOVE
    return VEC_ANY_ABOVE(v, splat(bound));
#else
    int found = 0;
    for (int i = 0; i < LANES; i++) found |= v[i] > bound;
    return found;
#endif
}

#define PARTNER(lane, distance) (((lane) ^ (distance)) % LANES)
#define FOLD(v, combine, distance)                                                                 \
    if (distance < LANES) v = combine(v, SHUFFLE(v, v, EACH_LANE(PARTNER, distance)))
#define PLUS(a, b) ((a) + (b))

INLINE float sum_of_lanes(vec v) {
    FOLD(v, PLUS, 8); FOLD(v, PLUS, 4); FOLD(v, PLUS, 2); FOLD(v, PLUS, 1);
    return v[0];
}

INLINE float largest_lane(vec v) {
    FOLD(v, larger, 8); FOLD(v, larger, 4); FOLD(v, larger, 2); FOLD(v, larger, 1);
    return v[0];
}

// Transposes LANES vectors by swapping the off-diagonal blocks of each size in turn.
#define UPPER_ROW(lane, size) (((lane) & (size)) ? LANES + (lane) - (size) : (lane))
#define LOWER_ROW(lane, size) (((lane) & (size)) ? LANES + (lane) : ((lane) + (size)) % LANES)
#define SWAP_BLOCKS(rows, size)                                                                    \
    UNROLL for (int i = 0; i < LANES - size; i++) if (!(i & size)) {                               \
        vec upper = rows[i], lower = rows[i + size];                                               \
        rows[i] = SHUFFLE(upper, lower, EACH_LANE(UPPER_ROW, size));                               \
        rows[i + size] = SHUFFLE(upper, lower, EACH_LANE(LOWER_ROW, size));                        \
    }

INLINE void transpose(vec rows[LANES]) {
    SWAP_BLOCKS(rows, 1) SWAP_BLOCKS(rows, 2) SWAP_BLOCKS(rows, 4) SWAP_BLOCKS(rows, 8)
}

// e^x to about one unit in the last place, for x <= 0. Exactly 1 at 0, and 0 below -87.
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f); // adding it leaves an integer in the low bits
    vec shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = multiply_add(n, splat(-0x1.62e4p-1f), x); // ln 2 in two parts
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 5040.f);
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(x < splat(-87), splat(0), series * power);
}

INLINE vec sigmoid(vec x) {
    vec decay = exponential((vec)((uvec)x | 0x80000000)); // e^-|x| cannot overflow
    return choose(x < splat(0), decay, splat(1)) / (splat(1) + decay);
}

INLINE vec silu(vec x) { return x * sigmoid(x); }

// ln(1 + e^x). With u = e^-|x|, ln(1 + u) is 2 atanh(u / (2 + u)), whose series converges fast.
INLINE vec softplus_lanes(vec x) {
    const vec u = exponential((vec)((uvec)x | 0x80000000)), z = u / (u + 2), square = z * z;
    vec series = splat(1 / 15.f);
    UNROLL for (int n = 13; n > 0; n -= 2) series = multiply_add(series, square, splat(1.f / n));
    return multiply_add(z * 2, series, larger(splat(0), x));
}

// cap * tanh(x / cap)
INLINE vec softly_capped(vec x, float cap) { return (sigmoid(x * (2 / cap)) * 2 - 1) * cap; }

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE float *row_of(strided_rows rows, int64_t row) { return rows.data + row * rows.stride; }

INLINE bool all_finite(const float *row, int64_t count) {
    int finite = 1;
    for (int64_t i = 0; i < count; i++) finite &= (bits_of(row[i]) & 0x7fffffff) < 0x7f800000;
    return finite;
}

// NaN if the row holds one.
INLINE float largest_of(const float *row, int64_t count) {
    vec best = splat(-INFINITY), broken = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = load_some(row + i, count - i, -INFINITY);
        best = larger(best, v);
        broken = choose(v != v, v, broken);
    }
    return largest_lane(best) + sum_of_lanes(broken);
}

INLINE float sum_of_squares(const float *x, int64_t width) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec v = load_some(x + i, width - i, 0);
        squares = multiply_add(v, v, squares);
    }
    return sum_of_lanes(squares);
}

INLINE void rms_norm(float *out, const float *x, const float *weight, int64_t width, float eps) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}
