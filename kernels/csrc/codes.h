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
#define FACTORS_AHEAD 1024 // bytes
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

// One step of the `half`-th half unit, as unsigned bytes, for the outputs that `codes` begins.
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

INLINE vec widen_factor(const char *source, int type) {
    if (type != FLOAT8_E8M0) return widen(source, type);
    const uint8_t *exponents = (const uint8_t *)source;
    return (vec)((uvec){EACH_LANE(ELEMENT, exponents)} << 23);
}

typedef float block_values[GROUP_OUTPUTS];

// Where a run of blocks is in a factor.
typedef struct {
    const char *values;
    int64_t columns_left; // that share them
} factor_cursor;

INLINE factor_cursor cursor_at(const factor *f, int64_t columns, int64_t group) {
    const int64_t first = group * CEIL_DIV(columns, f->size) * GROUP_OUTPUTS;
    return (factor_cursor){(const char *)f->data + first * size_of(f->dtype), f->size};
}

// Writes the next values of a factor times `others` for so many blocks, and moves on.
INLINE void read_factor_as(block_values *out, const factor *f, factor_cursor *cursor, int type,
                           int64_t blocks, int64_t block, const float *others) {
    const int64_t row_bytes = GROUP_OUTPUTS * size_of(type), size = f->size;
    factor_cursor at = *cursor;
    vec times[GROUP_VECTORS];
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++)
        times[v] = others ? load(others + v * LANES) : splat(1);
    for (int64_t b = 0; b < blocks; b++, at.columns_left -= block) {
        if (at.columns_left <= 0) at = (factor_cursor){at.values + row_bytes, size};
        UNROLL for (int line = 0; line < row_bytes; line += CACHE_LINE)
            prefetch_line(at.values + FACTORS_AHEAD + line);
        UNROLL for (int v = 0; v < GROUP_VECTORS; v++)
            store(out[b] + v * LANES,
                  widen_factor(at.values + v * LANES * size_of(type), type) * times[v]);
    }
    *cursor = at;
}

NOINLINE void read_factor(block_values *out, const factor *f, factor_cursor *cursor, int64_t blocks,
                          int64_t block, const float *others) {
    if (f->dtype == FLOAT8_E8M0) read_factor_as(out, f, cursor, FLOAT8_E8M0, blocks, block, others);
    else WITH_CONSTANT_DTYPE((dtype)f->dtype, type,
                             read_factor_as(out, f, cursor, type, blocks, block, others))
}

// Reads the product of a pair of factors block by block, from a group of panels' first column on.
typedef struct {
    _Alignas(64) block_values second; // as it was last read
    int64_t blocks_left;              // that share it
    const factor *pair;
    factor_cursor cursors[2];
} factor_reader;

INLINE void begin_factors(factor_reader *reader, const factor pair[2], int64_t columns,
                          int64_t group) {
    reader->pair = pair, reader->blocks_left = pair[1].data ? 0 : INT64_MAX;
    for (int i = 0; i < 2 && pair[i].data; i++)
        reader->cursors[i] = cursor_at(pair + i, columns, group);
}

static void read_factors(block_values *out, factor_reader *reader, int64_t blocks, int64_t block) {
    const factor *pair = reader->pair;
    for (int64_t count; pair->data && blocks; out += count, blocks -= count) {
        if (!reader->blocks_left) {
            read_factor(&reader->second, pair + 1, reader->cursors + 1, 1, pair[1].size, NULL);
            reader->blocks_left = pair[1].size >> __builtin_ctzll(block);
        }
        reader->blocks_left -= count = MIN(blocks, reader->blocks_left);
        read_factor(out, pair, reader->cursors, count, block, pair[1].data ? reader->second : NULL);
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
    factor_reader readers[2];
    begin_factors(readers, f->scales, f->columns, group);
    begin_factors(readers + 1, f->offsets, f->columns, group);
    uint32_t word = 0;
    for (int64_t column = 0; column < f->columns; column++, word >>= 8) {
        if (!(column & (f->block - 1))) {
            read_factors(&scales, readers, 1, f->block);
            read_factors(&offsets, readers + 1, 1, f->block);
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
