// Conversions between float32 and the stored dtypes.

typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));
typedef uint8_t bvec __attribute__((vector_size(LANES)));

#define ELEMENT(lane, array) array[lane]

#define DTYPE_CASE(...) CONSTANT_CASE(dtype, __VA_ARGS__)
#define WITH_CONSTANT_DTYPE(type, ...)                                                             \
    switch (type) {                                                                                \
        DTYPE_CASE(FLOAT32, __VA_ARGS__) DTYPE_CASE(BFLOAT16, __VA_ARGS__)                         \
        DTYPE_CASE(FLOAT16, __VA_ARGS__) DTYPE_CASE(FLOAT8_E4M3, __VA_ARGS__)                      \
        DTYPE_CASE(FLOAT8_E5M2, __VA_ARGS__) DTYPE_CASE(INT8, __VA_ARGS__)                         \
    }

INLINE int64_t size_of(dtype type) { return type == FLOAT32 ? 4 : type <= FLOAT16 ? 2 : 1; }

INLINE bool is_scaled(dtype type) { return size_of(type) == 1; }

INLINE vec widen_float16(const void *source) {
#ifdef VEC_LOAD_F16
    return VEC_LOAD_F16((const half_bits *)source);
#else
    const half_bits *halves = source;
    uvec bits = {EACH_LANE(ELEMENT, halves)}, magnitude = (bits & 0x7fff) << 13;
    uvec rebased = (uvec)((vec)magnitude * splat(0x1p112f));
    uvec not_finite = (uvec)((ivec)magnitude >= 0x7c00 << 13) & 0x7f800000;
    return (vec)(rebased | not_finite | (bits & 0x8000) << 16);
#endif
}

// LANES stored values as float32, before any scale.
INLINE vec widen(const void *source, dtype type) {
    const half_bits *halves = source;
    const int8_t *bytes = source;
    if (type == FLOAT32) return load(source);
    if (type == FLOAT16) return widen_float16(source);
    if (type == BFLOAT16) return (vec)((uvec){EACH_LANE(ELEMENT, halves)} << 16);
    if (type == INT8) return __builtin_convertvector((ivec){EACH_LANE(ELEMENT, bytes)}, vec);
    // A float8 fits in a float16's fields. E4M3's NaN is never stored, and is not decoded.
    hvec extended = {EACH_LANE(ELEMENT, bytes)};
    hvec fields = type == FLOAT8_E5M2 ? extended << 8 : extended << 7 & 0xbfff;
    half_bits staged[LANES];
    memcpy(staged, &fields, sizeof staged);
    return type == FLOAT8_E5M2 ? widen_float16(staged) : widen_float16(staged) * 256;
}

NOINLINE vec widen_tail(const void *source, int64_t count, dtype type) {
    float tail[LANES] = {0};
    memcpy(tail, source, count * size_of(type));
    return widen(tail, type);
}

// Up to `count` values, then zeros.
INLINE vec widen_some(const void *source, int64_t count, dtype type) {
    return count >= LANES ? widen(source, type) : widen_tail(source, count, type);
}

// Widens `count` values and pads them to a whole number of vectors.
INLINE void widen_row(float *target, const void *source, int64_t count, dtype type, float scale) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = widen_some((const char *)source + i * size_of(type), count - i, type);
        store(target + i, is_scaled(type) ? v * scale : v);
    }
}

INLINE uvec shift_to_nearest_even(uvec bits, int shift) {
    return (bits + ((1u << (shift - 1)) - 1) + (bits >> shift & 1)) >> shift;
}

// In its low bits, the nearest value in a narrower float format, for a `size` in its range.
// One addition rounds it: the other term's last place is the format's at that size, and its low
// bits already hold the exponent's field, less the 1 that the leading bit of `size` adds.
INLINE uvec narrow_magnitude(vec size, int mantissa_bits, int bias) {
    const uint32_t least_normal = (128 - bias) << 23, dropped = 23 - mantissa_bits;
    uvec power = (uvec)larger(splat(float_of(least_normal)), size) & 0x7f800000;
    uvec rounder = power + (power >> dropped) + ((dropped << 23) - (least_normal >> dropped));
    return (uvec)(size + (vec)rounder);
}

INLINE float largest_finite(dtype scaled_type) {
    return scaled_type == INT8 ? 127 : scaled_type == FLOAT8_E4M3 ? 448 : 57344;
}

// In each lane's low bits, its value in `type`, rounded to nearest even. Scaled dtypes saturate.
INLINE uvec narrow(vec v, dtype type) {
    const uvec sign = (uvec)v & 0x80000000, is_nan = (uvec)(v != v);
    if (type == BFLOAT16) return (shift_to_nearest_even((uvec)v, 16) & ~is_nan) | (0x7fc0 & is_nan);
    const float limit = type == FLOAT16 ? 0x1p16f : largest_finite(type);
    const vec size = -larger(splat(-limit), (vec)((uvec)v | 0x80000000));
    if (type == FLOAT16) return sign >> 16 | narrow_magnitude(size, 10, 15) | (0x200 & is_nan);
    if (type == FLOAT8_E4M3) return sign >> 24 | narrow_magnitude(size, 3, 7);
    if (type == FLOAT8_E5M2) return sign >> 24 | narrow_magnitude(size, 2, 15);
    return (uvec)((vec)((uvec)size | sign) + 0x1.8p23f); // leaves the integer in the low bits
}

INLINE bvec low_bytes(uvec words) {
#ifdef VEC_LOW_BYTES
    return (bvec)VEC_LOW_BYTES(words);
#else
    // In one step, GCC goes lane by lane.
    return __builtin_convertvector(__builtin_convertvector(words, hvec), bvec);
#endif
}

INLINE void store_narrowed(void *target, vec v, dtype type) {
    const uvec bits = narrow(v, type);
    const hvec halves = __builtin_convertvector(bits, hvec);
    const bvec bytes = low_bytes(bits);
    if (is_scaled(type)) memcpy(target, &bytes, sizeof bytes);
    else memcpy(target, &halves, sizeof halves);
}

// NaN if the row is not finite.
INLINE float row_scale(const float *row, int64_t count, dtype type) {
    uint32_t peak = 0; // as bits, NaN is above infinity
    for (int64_t i = 0; i < count; i++) peak = MAX(peak, bits_of(row[i]) & 0x7fffffff);
    return peak < bits_of(INFINITY) ? float_of(peak) / largest_finite(type) : NAN;
}

// Returns the scale, which only the scaled dtypes need.
INLINE float narrow_row(void *target, const float *source, int64_t count, dtype type) {
    const float scale = is_scaled(type) ? row_scale(source, count, type) : 1;
    const int64_t size = size_of(type), body = count / LANES * LANES;
    if (type == FLOAT32) memcpy(target, source, count * size);
    else if (!(scale > 0)) memset(target, 0, count * size);
    else {
        for (int64_t i = 0; i < body; i += LANES)
            store_narrowed((char *)target + i * size, load(source + i) / scale, type);
        if (body == count) return scale;
        half_bits tail[LANES];
        store_narrowed(tail, load_some(source + body, count - body, 0) / scale, type);
        memcpy((char *)target + body * size, tail, (count - body) * size);
    }
    return scale;
}
