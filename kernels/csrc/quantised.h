// Products with a quantised weight: of 8-bit activations with integer codes, or of floats with fp8.

#define LONGEST_BLOCK 128
#define QUANTISED_ROWS 132 // that share one pass over the weights
#define SMALLEST_PEAK 0x1p-100f // below it, a block's scale would have no inverse

INLINE int64_t staged_words(const code_format *f) {
    if (f->encoding == FP8_CODES) return f->columns;
    return f->columns / f->block * (f->block + sizeof(staged_block)) / 4;
}

// Up to LANES blocks at once, each with a lane of the vectors that describe them. A block that is
// not finite gets a scale of NaN.
INLINE void quantise_blocks(char *out, const float *x, int blocks, int block, int zero,
                            float step) {
    const int stride = sizeof(staged_block) + block;
    // As integers, magnitudes keep their order, and a NaN's is above infinity's.
    vec lanes[LANES] = {0};
    for (int b = 0; b < blocks; b++) {
        ivec peaks = {0};
        UNROLL for (int i = 0; i < block; i += LANES)
            peaks = larger_words(peaks, (ivec)load(x + b * block + i) & 0x7fffffff);
        lanes[b] = (vec)peaks;
    }
    transpose(lanes);
    ivec peaks = (ivec)lanes[0];
    UNROLL for (int i = 1; i < LANES; i++) peaks = larger_words(peaks, (ivec)lanes[i]);
    const ivec is_finite = (vec)peaks < INFINITY;
    // They lack two bits, so that their products with SUM_BASE are exact.
    const vec scales = choose(is_finite, (vec)((uvec)((vec)peaks * (1.f / 127)) & ~3u), splat(NAN));
    const vec inverses = choose((vec)peaks >= SMALLEST_PEAK, 1 / scales, splat(0));

    for (int b = 0; b < blocks; b++) {
        vec totals = splat(0);
        UNROLL for (int i = 0; i < block; i += LANES) {
            const vec rounded = load(x + b * block + i) * inverses[b] + SUM_BASE;
            const bvec codes = low_bytes((uvec)rounded);
            memcpy(out + b * stride + sizeof(staged_block) + i, &codes, sizeof codes);
            totals += rounded - SUM_BASE;
        }
        lanes[b] = totals;
    }
    transpose(lanes);
    vec totals = lanes[0];
    UNROLL for (int i = 1; i < LANES; i++) totals += lanes[i];
    totals = choose(is_finite, totals, splat(0));
    for (int b = 0; b < blocks; b++)
        *(staged_block *)(out + b * stride) =
            (staged_block){bits_of(SUM_BASE) - zero * (int32_t)totals[b], scales[b] * step,
                           -SUM_BASE * scales[b] * step, -totals[b] * scales[b]};
}

// The inputs of so many columns. They are copied to `room` unless they are in order already.
INLINE const float *inputs_of(float *room, const float *x, const packed_weight *weight,
                              int64_t matrix, int64_t column, int64_t count) {
    if (!weight->codes.sources && column + count <= weight->inputs) return x + column;
    for (int64_t i = 0, input; i < count; i++)
        room[i] = (input = source_of(weight, matrix, column + i)) < 0 ? 0 : x[input];
    return room;
}

static void stage_for_codes(float *target, const float *x, const packed_weight *weight,
                            int64_t matrix) {
    const code_format *f = &weight->codes;
    const int zero = zero_of(f) - lowering(f->encoding);
    float room[LANES * LONGEST_BLOCK];
    for (int64_t column = 0, count; column < f->columns; column += count) {
        count = MIN(LANES * f->block, f->columns - column);
        const float *inputs = inputs_of(room, x, weight, matrix, column, count);
        if (f->encoding == FP8_CODES) {
            memcpy(target + column, inputs, count * sizeof(float));
            continue;
        }
        const int blocks = count >> __builtin_ctzll(f->block);
        const float step = level_step(f);
        if (f->block == 16) quantise_blocks((char *)target, inputs, blocks, 16, zero, step);
        else if (f->block == 32) quantise_blocks((char *)target, inputs, blocks, 32, zero, step);
        else quantise_blocks((char *)target, inputs, blocks, 64, zero, step);
        target += (blocks * sizeof(staged_block) + count) / sizeof(float);
    }
}

INLINE void expand_codes_as(char *out, const char *codes, int64_t columns, encoding code) {
    for (int64_t half = 0; half < columns / HALF_UNIT; half++, out += HALF_STEPS * WORD_ROW)
        for (int at = 0; at < WORD_ROW; at += sizeof(vec)) {
            uvec steps[HALF_STEPS];
            UNROLL for (int s = 0; s < HALF_STEPS; s++)
                steps[s] = step_codes(codes + at, code, half, s) ^ EACH_BYTE(lowering(EXPANDED));
            UNROLL for (int s = 0; s < HALF_STEPS; s++)
                store(out + s * WORD_ROW + at, (vec)steps[s]);
        }
}

// To a byte each, so that many tiles need not each unpack them.
NOINLINE void expand_codes(char *out, const char *codes, int64_t columns, encoding code) {
    if (code == INT4_CODES) expand_codes_as(out, codes, columns, INT4_CODES);
    else if (code == INT5_CODES) expand_codes_as(out, codes, columns, INT5_CODES);
    else if (code == INT6_CODES) expand_codes_as(out, codes, columns, INT6_CODES);
    else expand_codes_as(out, codes, columns, FP4_CODES);
}

INLINE bool is_cheap_to_unpack(encoding code) {
#ifdef VEC_DOT_BYTES
    // AMD's cores have pipes that shift and mask beside the dot products.
    if (code == INT4_CODES) return is_amd();
#endif
    return code == INT8_CODES;
}

static void multiply_integer_codes(strided_rows out, block_values *sums, strided_rows x,
                                   int64_t rows, const packed_weight *weight, int64_t group) {
    const code_format *f = &weight->codes;
    _Alignas(64) char expanded[CHUNK * GROUP_OUTPUTS];
    const bool expands = rows > INTEGER_ROWS && !is_cheap_to_unpack(f->encoding);
    const int code = expands ? EXPANDED : f->encoding;
    integer_product p; // too large to clear
    p.x_stride = x.stride * 4, p.block_halves = f->block / HALF_UNIT;
    // A step adds up to 2 * 127 times the largest byte to a 16-bit sum.
    const int byte_bits = f->encoding == FP4_CODES ? 5 : bits_in(f->encoding);
    p.run_steps = MIN(128 >> byte_bits, f->block / 4);
    p.has_offsets = f->offsets[0].data;
    share_prefetches(&p, rows, code, code_bytes(f->encoding, HALF_UNIT));
    factor_reader scales, offsets;
    begin_factors(&scales, f->scales, f->columns, group);
    begin_factors(&offsets, f->offsets, f->columns, group);
    const char *staged = (const char *)x.data;
    for (int64_t column = 0, count; column < f->columns; column += count) {
        count = MIN(CHUNK, f->columns - column);
        const int64_t blocks = count >> __builtin_ctzll(f->block);
        p.halves = count / HALF_UNIT;
        p.out = column + count == f->columns ? out : (strided_rows){0};
        p.codes = codes_at(weight, group, column);
        p.prefetch = codes_at(weight, group, column + count);
        read_factors(p.scales, &scales, blocks, f->block);
        read_factors(p.scales + CHUNK_BLOCKS, &offsets, blocks, f->block);
        if (expands) expand_codes(expanded, p.codes, count, f->encoding), p.codes = expanded;
        multiply_integers(&p, sums, staged, rows, code);
        staged += count + blocks * sizeof(staged_block);
    }
}

static void multiply_fp8_codes(strided_rows out, block_values *sums, strided_rows x, int64_t rows,
                               const packed_weight *weight, int64_t group) {
    const code_format *f = &weight->codes;
    _Alignas(64) block_values widened[LONGEST_BLOCK], partial[QUANTISED_ROWS], scales;
    const bool widens = rows > TILE_ROWS;
    const int64_t size = widens ? sizeof(float) : 1;
    product part = {.x_stride = x.stride, .rows = rows, .depth = f->block, .panels = PANEL_GROUP,
                    .panel_bytes = PANEL * size, .step_bytes = GROUP_OUTPUTS * size,
                    .out = partial[0], .out_stride = GROUP_OUTPUTS};
    factor_reader reader;
    begin_factors(&reader, f->scales, f->columns, group);
    for (int64_t column = 0; column < f->columns; column += f->block) {
        const char *codes = codes_at(weight, group, column);
        part.following = codes_at(weight, group, column + f->block);
        for (int64_t i = 0; widens && i < f->block; i++) {
            prefetch_line(part.following + i * GROUP_OUTPUTS);
            widen_row(widened[i], codes + i * GROUP_OUTPUTS, GROUP_OUTPUTS, FLOAT8_E4M3, 1);
        }
        part.x = x.data + column, part.weight = widens ? (const char *)widened : codes;
        multiply(&part, widens ? FLOAT32 : FLOAT8_E4M3);
        read_factors(&scales, &reader, 1, f->block);
        for (int64_t r = 0; r < rows; r++)
            for (int i = 0; i < GROUP_OUTPUTS; i += LANES)
                store(sums[r] + i,
                      multiply_add(load(partial[r] + i), load(scales + i), load(sums[r] + i)));
    }
    for (int64_t r = 0; r < rows; r++) memcpy(row_of(out, r), sums[r], sizeof *sums);
}

// Up to QUANTISED_ROWS staged rows times one group of panels.
static void multiply_codes(strided_rows out, strided_rows x, int64_t rows,
                           const packed_weight *weight, int64_t group) {
    _Alignas(64) block_values sums[QUANTISED_ROWS];
    memset(sums, 0, rows * sizeof *sums);
    if (weight->codes.encoding == FP8_CODES) multiply_fp8_codes(out, sums, x, rows, weight, group);
    else multiply_integer_codes(out, sums, x, rows, weight, group);
}
