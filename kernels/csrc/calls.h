// The library's interface: a program is an array of calls, each an op and its arguments.
//
// Every field is eight bytes wide, and kernels/native/ lists the same fields in the same order.
// Activations are float32. Strides count elements.
#pragma once

#include <stdint.h>

// Older compilers cannot build this instruction set, and should still build the others.
#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 12)
#define WITH_AVX512_BF16
#endif

typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, INT8 } dtype;
enum { FLOAT8_E8M0 = INT8 + 1 }; // only for a factor

typedef enum {
    PLAIN, INT4_CODES, INT5_CODES, INT6_CODES, INT8_CODES, FP4_CODES, FP8_CODES
} encoding;

// A packed weight is a row of panels, each holding PANEL outputs for every input:
//   bfloat16   [panels][inputs / 2][PANEL][2], the pairs that dot-product instructions take
//   others     [panels][inputs][PANEL]
// Inputs are padded to an even count, and panels to a multiple of PANEL_GROUP.
#define PANEL 16
#define PANEL_GROUP 4

// A value that a squeezed weight has no code for, by its place in its group's steps.
typedef struct {
    int32_t place, bits;
} misfit;

// A value for each output and each `size` columns: [groups of panels][columns / size][outputs].
typedef struct {
    const void *data; // null stands for 1
    int64_t dtype, size;
} factor;

// kernels/quantised.py says what these mean, and codes.h how the codes are laid out.
typedef struct {
    int64_t encoding, zero, columns;
    int64_t block;          // columns that share their factors, and a scale of the activations
    const int32_t *sources; // [matrices][columns], or null
    factor scales[2], offsets[2];
} code_format;

typedef struct {
    const void *data;
    int64_t dtype, inputs, panels;
    // Only if it is bfloat16 that squeeze.h has laid out. Each group has a start in the list.
    const int32_t *misfit_starts;
    const misfit *misfits;
    int64_t lowest_exponent;
    code_format codes; // unless the encoding is PLAIN, it takes the place of the dtype
} packed_weight;

typedef struct {
    float *data; // null if the op can do without
    int64_t stride;
} strided_rows;

typedef struct {
    int64_t block, head, plane;
} page_strides;

// A page is [block_size][width], with a scale for each row if the dtype takes one byte.
typedef struct {
    void *data;
    page_strides strides;
    float *scales;
    page_strides scale_strides;
    int64_t dtype, heads, planes, block_size, width;
} kv_pages;

// One kind of recurrent state, [slots][heads][planes][width]. A slot takes the place of a block.
typedef struct {
    float *data;
    page_strides strides;
    int64_t heads, planes, width;
} state_band;

typedef struct {
    int64_t heads, head_dim, groups, state_size, sequences;
    const int32_t *row_starts, *sources, *targets;
} recurrent_step;

typedef struct {
    packed_weight weight;
    const uint32_t *pairs; // [panels * PANEL][inputs / 2], padded
} squeeze_args;

typedef struct {
    strided_rows x;        // of any four-byte words
    const int64_t *places; // of each row among the outputs
    int64_t rows, width;
    uint32_t *out; // [outputs / height][depth][height]
    int64_t depth, height;
} interleave_args;

typedef struct {
    packed_weight table;
    int64_t first, count; // the ids that the table holds
    double scale;
    const int32_t *ids;
    float *out;
    int64_t rows;
} embed_args;

typedef struct {
    packed_weight weight;
    const float *bias; // may be null
    int64_t outputs;
    strided_rows x;
    int64_t rows;
    float *out; // [rows][panels * PANEL]
} linear_args;

typedef struct {
    packed_weight weight;          // the first of the stack; the others follow it
    const float *bias;             // [count][outputs], or null
    int64_t first, count, outputs; // the ids that the stack holds, and each one's width
    strided_rows x;
    int64_t choice_stride;
    const int32_t *ids; // if null, each row's ids count from 0
    int64_t ids_stride, rows, choices;
    float *out; // [rows][choices][outputs]
} stack_linear_args;

typedef struct {
    strided_rows x, residual;
    double x_scale, sum_scale;
    const float *weight, *bias; // with a bias it is a layer norm
    double eps;
    float *out;
    int64_t rows, width;
} add_norm_args;

typedef struct {
    strided_rows x;
    float *out;
    int64_t rows, heads, head_dim;
} head_squares_args;

typedef struct {
    strided_rows x, gates;
    float *out;
    int64_t rows, width;
} sigmoid_gate_args;

typedef struct {
    strided_rows x;
    double cap;
    float *out;
    int64_t rows, width;
} soft_cap_args;

typedef struct {
    strided_rows x;
    float *out;
    int64_t rows, width;
} relu_squared_args;

typedef struct {
    strided_rows x;
    float *out;
    int64_t rows, width, exact;
} gelu_args;

typedef struct {
    strided_rows x;
    float *out;
    int64_t rows, width;
    double slope, cubic, limit, offset;
} glu_args;

typedef struct {
    strided_rows x, out;
    const int32_t *indices; // null for every row in turn
    int64_t rows, width;
} take_rows_args;

// A head is runs of `distance` elements, and every other run turns with the next.
typedef struct {
    const float *table; // [positions][2][pairs]: the cosines, then the sines
    int64_t pairs, distance;
} rotation;

typedef struct {
    kv_pages pages;
    strided_rows qkv;
    int64_t rows, query_heads;
    int64_t parts; // how many of the queries, keys and values `qkv` holds
    int64_t value_padding;
    const int32_t *positions, *slots;
    rotation rotations;
    const float *query_scales, *query_norm, *key_norm, *value_norm; // may be null
    double eps;
    float *queries;
} rope_append_args;

typedef struct {
    kv_pages pages;
    strided_rows queries, absorbed, latent;
    int64_t rows, query_heads, query_width, rank;
    const int32_t *positions, *slots;
    const float *rotations, *norm; // the first may be null
    double eps;
    float *out;
} latent_append_args;

typedef struct {
    kv_pages pages;
    strided_rows queries;
    int64_t query_heads, value_width, sequences;
    const int32_t *row_starts, *positions, *table_starts, *block_table;
    const int32_t *horizons; // may be null
    double scale;
    int64_t window; // 0 for none
    int64_t chunked, first_position;
    double score_cap;   // 0 for none
    const float *sinks; // may be null
    float *out;
} attention_args;

typedef struct {
    strided_rows x;
    int64_t rows, heads, head_dim;
    const int32_t *positions;
    rotation rotations;
    int64_t skipped, lag, backwards;
    const float *norm; // may be null
    double eps;
    float *out;
} rotate_heads_args;

// The pages of one head, whose rows may each stand for several tokens.
typedef struct {
    kv_pages pages;
    int64_t tokens_per_entry, block_tokens;
    const int32_t *table_starts, *block_table;
} entry_cache;

typedef struct {
    int64_t rows, sequences;
    const int32_t *row_starts, *positions;
} step_rows;

// kernels/ops.py defines it, as `Entries`.
typedef struct {
    entry_cache cache;
    int64_t first, window; // 0 for no window
    const int32_t *chosen; // may be null
    int64_t chosen_stride, most_chosen;
} entry_source;

typedef struct {
    entry_cache cache;
    strided_rows x;
    int64_t rows;
    const int32_t *positions, *slots;
} append_entries_args;

typedef struct {
    entry_cache cache;
    step_rows step;
    const float *bias;
    int64_t run, width;
    float *out;
} compress_args;

typedef struct {
    entry_source keys;
    step_rows step;
    strided_rows queries, weights;
    int64_t heads, top_k;
    int32_t *out;
} select_entries_args;

typedef struct {
    entry_source sources[2];
    int64_t source_count;
    step_rows step;
    strided_rows queries;
    int64_t heads, value_width;
    double scale;
    const float *sinks; // may be null
    float *out;
} sparse_attention_args;

typedef struct {
    strided_rows streams, logits;
    int64_t rows, count, width, mixes, iterations;
    const float *scales, *biases;
    double eps, norm_eps;
    float *out, *mixing;
} read_streams_args;

typedef struct {
    strided_rows streams, output, mixing;
    int64_t rows, count, width;
} write_streams_args;

typedef struct {
    kv_pages source, target;
    const int32_t *source_slots, *target_slots;
    int64_t tokens;
} copy_tokens_args;

typedef struct {
    recurrent_step step;
    state_band x_band, bc_band;
    strided_rows xbc, input_gate, output_gate; // both gates or neither
    const float *weight, *bias; // the bias may be null
    int64_t taps;
    float *out;
} causal_conv_args;

typedef struct {
    recurrent_step step;
    state_band ssm;
    strided_rows xbc, dt, gate;
    const float *dt_bias, *a, *d;
    double dt_min, dt_max;
    float *out, *squares;
} scan_args;

typedef struct {
    recurrent_step step;
    state_band ssm;
    strided_rows vkq, dt, beta, gate;
    const float *dt_bias, *a, *norm;
    double eps;
    int64_t decays_by_row, sigmoid_gate;
    float *out;
} delta_rule_args;

typedef struct {
    strided_rows y, squares;
    const float *weight;
    double eps;
    int64_t span, first, rows, heads, head_dim;
    float *out;
} span_norm_args;

typedef enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS } scoring;

typedef struct {
    strided_rows logits;
    int64_t rows, experts, top_k, scoring, normalize, groups, top_groups;
    double scale;
    const float *bias, *expert_scales; // may be null
    const int32_t *slots;              // may be null
    const int32_t *table, *tokens;     // may be null
    int32_t *ids;
    float *weights;
} route_args;

typedef struct {
    strided_rows outputs, weights, shared; // without weights, each is 1
    int64_t rows, top_k, width;
    float *out;
} combine_args;

typedef struct {
    const float *logits;
    int64_t stride, rows, vocab;
    const float *temperature, *top_p;
    const int32_t *top_k;
    const uint64_t *keys;
    float *weights; // scratch, [rows][vocab rounded up to PANEL]
    int32_t *out;
} sample_args;

typedef struct {
    const float *logits;
    int64_t stride, rows, vocab;
    float *out;
} log_sum_exp_args;

#define FOR_EACH_OP(X)                                                                             \
    X(rotate_heads) X(append_entries) X(compress) X(select_entries) X(sparse_attention)            \
    X(read_streams) X(write_streams)                                                               \
    X(head_squares) X(sigmoid_gate) X(soft_cap) X(gelu)                                            \
    X(embed) X(linear) X(stack_linear) X(add_norm) X(glu) X(relu_squared) X(take_rows)             \
    X(rope_append) X(latent_append) X(attention) X(copy_tokens) X(causal_conv) X(scan)             \
    X(span_norm) X(delta_rule) X(route) X(combine) X(sample) X(log_sum_exp) X(squeeze) X(interleave)

#define OP_ID(name) OP_##name,
enum { FOR_EACH_OP(OP_ID) OP_COUNT };

typedef void (*op_function)(const void *args);

typedef struct {
    int64_t op;
    const void *args;
} call;

// The name of the index-th instruction set that this CPU can run, best first; null past the last.
const char *splitserve_isa_name(int64_t index);
// The id of the named op, or -1 if there is none whose arguments take that many bytes.
int64_t splitserve_op_id(const char *name, int64_t args_size);
void splitserve_run(int64_t isa, int64_t threads, const call *calls, int64_t count);
