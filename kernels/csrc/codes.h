// Reads the codes and the factors of a quantised weight.
//
// A group of panels is stored by itself. In fp8 it is [columns][outputs] bytes. Otherwise it is
// [units][bits][outputs] words, where a unit is eight steps of four columns. A step has one byte of
// a word for each of its columns, as integer dot products take them:
//   8 bits   step s is word s
//   fewer    its low four bits are in word s / 2, from bit s % 2 * 4 of each byte
//   5 bits   and the fifth is bit s, in word 4
//   6 bits   and the other two are from bit s % 4 * 2, in word 4 + s / 4

#define UNIT 32
#define HALF_UNIT 16
#define HALF_STEPS 4
#define WORD_ROW (GROUP_OUTPUTS * 4) // in bytes
#define GROUP_VECTORS (GROUP_OUTPUTS / LANES)
#define EACH_BYTE(byte) (0x01010101u * (byte))
// E2M1's values, doubled and raised by FP4_ZERO, are the bytes of these words.
#define FP4_ZERO 12
#define FP4_WORD(lane, x) (uint32_t[]){0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608}[(lane) % 4]

INLINE int bits_in(encoding code) {
    return code == INT5_CODES ? 5 : code == INT6_CODES ? 6
           : code == INT4_CODES || code == FP4_CODES ? 4 : 8;
}

// Of one group of panels.
INLINE int64_t code_bytes(encoding code, int64_t columns) {
    return columns * bits_in(code) * (GROUP_OUTPUTS / 8);
}

INLINE const char *codes_at(const packed_weight *weight, int64_t group, int64_t column) {
    const code_format *f = &weight->codes;
    return (const char *)weight->data + code_bytes(f->encoding, group * f->columns + column);
}

INLINE uvec look_up_fp4(uvec nibbles) {
    const uvec table = {EACH_LANE(FP4_WORD, 0)};
#ifdef VEC_LOOK_UP
    return (uvec)VEC_LOOK_UP(table, nibbles);
#else
    uint8_t bytes[sizeof(uvec)], entries[sizeof(uvec)];
    store(bytes, (vec)nibbles), store(entries, (vec)table);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = entries[bytes[i]];
    return (uvec)load(bytes);
#endif
}

// One step of the `half`-th half unit, as unsigned bytes, for the outputs whose words begin `codes`.
INLINE uvec step_codes(const char *codes, encoding code, uint64_t half, int step) {
    if (code == INT8_CODES) return (uvec)load(codes + (half * HALF_STEPS + step) * WORD_ROW);
    const char *unit = codes + half / 2 * bits_in(code) * WORD_ROW;
    const char *pair = bits_in(code) == 4 ? codes + half * 2 * WORD_ROW
                                          : unit + half % 2 * 2 * WORD_ROW;
    const uvec low = (uvec)load(pair + step / 2 * WORD_ROW) >> step % 2 * 4 & EACH_BYTE(0x0f);
    if (code == INT4_CODES) return low;
    if (code == FP4_CODES) return look_up_fp4(low);
    if (code == INT5_CODES) {
        const uvec high = (uvec)load(unit + 4 * WORD_ROW) >> (uint32_t)(half % 2 * HALF_STEPS);
        return low | (high << (4 - step) & EACH_BYTE(0x10));
    }
    const uvec high = (uvec)load(unit + (4 + half % 2) * WORD_ROW);
    return low | ((step < 3 ? high << (4 - 2 * step) : high >> 2) & EACH_BYTE(0x30));
}

// The byte from `step_codes` that stands for 0, and what one more is worth.
INLINE int zero_of(const code_format *f) { return f->encoding == FP4_CODES ? FP4_ZERO : f->zero; }
INLINE float level_step(const code_format *f) { return f->encoding == FP4_CODES ? 0.5f : 1; }

INLINE const char *factor_at(const factor *f, int64_t columns, int64_t group, int64_t column) {
    const int64_t place = group * CEIL_DIV((uint32_t)columns, (uint32_t)f->size) +
                          (uint32_t)column / (uint32_t)f->size;
    return (const char *)f->data + place * GROUP_OUTPUTS * size_of(f->dtype);
}

INLINE vec widen_factor(const char *source, int type) {
    if (type != FLOAT8_E8M0) return widen(source, type);
    const uint8_t *exponents = (const uint8_t *)source;
    return (vec)((uvec){EACH_LANE(ELEMENT, exponents)} << 23);
}

typedef float block_values[GROUP_OUTPUTS];

INLINE void apply_factor(block_values *out, const char *source, int type, int64_t blocks,
                         int64_t block, int64_t size, int64_t within, bool is_first) {
    const int64_t row_bytes = GROUP_OUTPUTS * size_of(type), ahead = 16 * row_bytes;
    for (int64_t b = 0; b < blocks; b++, within += block) {
        if (within == size) within = 0, source += row_bytes;
        for (int64_t at = 0; at < row_bytes; at += 64) prefetch_line(source + ahead + at);
        UNROLL for (int i = 0; i < GROUP_OUTPUTS; i += LANES) {
            const vec value = widen_factor(source + i * size_of(type), type);
            store(out[b] + i, is_first ? value : load(out[b] + i) * value);
        }
    }
}

// The product of a pair of factors, for each of so many blocks from `column` on.
NOINLINE void read_factors(block_values *out, const factor pair[2], const code_format *format,
                           int64_t group, int64_t column, int64_t blocks) {
    for (const factor *f = pair; f < pair + 2 && f->data; f++) {
        const char *source = factor_at(f, format->columns, group, column);
        const int64_t within = (uint32_t)column % (uint32_t)f->size;
#define APPLY(type) apply_factor(out, source, type, blocks, format->block, f->size, within, f == pair)
        if (f->dtype == FLOAT8_E8M0) APPLY(FLOAT8_E8M0);
        else WITH_CONSTANT_DTYPE((dtype)f->dtype, type, APPLY(type))
#undef APPLY
    }
}

INLINE int64_t source_of(const packed_weight *weight, int64_t matrix, int64_t column) {
    const code_format *f = &weight->codes;
    if (f->sources) return f->sources[matrix * f->columns + column];
    return column < weight->inputs ? column : -1;
}

static void dequantise_row(float *out, const packed_weight *table, int64_t id, float times) {
    const code_format *f = &table->codes;
    const int64_t group = id / GROUP_OUTPUTS, own = id % GROUP_OUTPUTS, first = own / LANES * LANES;
    const char *codes = codes_at(table, group, 0);
    block_values scales, offsets = {0};
    uint32_t word = 0;
    for (int64_t column = 0; column < f->columns; column++, word >>= 8) {
        if (!(column & (f->block - 1))) {
            read_factors(&scales, f->scales, f, group, column, 1);
            read_factors(&offsets, f->offsets, f, group, column, 1);
        }
        float level;
        if (f->encoding == FP8_CODES)
            level = widen(codes + column * GROUP_OUTPUTS + first, FLOAT8_E4M3)[own % LANES];
        else {
            if (column % 4 == 0)
                word = step_codes(codes + 4 * first, f->encoding, column / HALF_UNIT,
                                  column / 4 % HALF_STEPS)[own % LANES];
            level = ((int)(word & 0xff) - zero_of(f)) * level_step(f);
        }
        const int64_t input = source_of(table, 0, column);
        if (input >= 0) out[input] = (level * scales[own] - offsets[own]) * times;
    }
}
