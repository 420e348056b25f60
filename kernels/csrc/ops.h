// All the ops, written once over vectors and compiled once per instruction set.
//
// The including file defines:
//   OPS_TABLE       the name of the table at the end of this file
//   LANES           floats in a vector: 4, 8 or 16
//   ACCUMULATORS    vector registers that a matmul tile may fill with sums
// and, where the hardware has them:
//   VEC_FMA(a, b, c)           a * b + c, rounded once
//   VEC_FMA_IN_PLACE(c, a, b)  the same, into the register of c
//   VEC_MAX(a, b)              a > b ? a : b
//   VEC_LOAD_F16(pointer)      LANES float16 values, widened
//   VEC_LOW_BYTES(words)       the low byte of each lane
//   VEC_STREAM(pointer, v)     an aligned store that bypasses the caches, on x86
//   VEC_DOT_BF16(sum, a, b)    sum + the dot product of each lane's bfloat16 pair
//   VEC_DOT_BYTES(sum, a, b)   into sum, the dot product of each lane's four bytes. Those of b are
//                              signed, and so are those of a if SIGNED_DOT is defined
//   VEC_DOT_BYTE_PAIRS(a, b)   or else: the same for two bytes, in 16 bits, and with it
//   VEC_DOT_HALVES(a, b)       the dot product of each lane's two 16-bit integers
//   VEC_LOOK_UP(table, bytes)  each byte's entry in 16 bytes that repeat across `table`
//
// The rule that every op keeps: an output is summed in one fixed order. Threads, tiles and
// batches divide the outputs, never a sum.
#include "vector.h"

#include "dtypes.h"

#include "interleave.h"
#include "pages.h"
#include "squeeze.h"
#include "tile.h"

#include "codes.h"
#include "integer_tile.h"
#include "quantised.h"

#include "linear.h"
#include "span.h"

#include "few_queries.h"

#include "recurrent.h"

#include "conv.h"
#include "mamba.h"

#include "delta.h"

#include "attention.h"
#include "experts.h"
#include "rope.h"
#include "rows.h"
#include "sampling.h"
#include "stack.h"
#include "streams.h"

#include "entries.h"
#include "indexer.h"
#include "sparse_attention.h"

#define OP_ENTRY(name) [OP_##name] = name,
const op_function OPS_TABLE[OP_COUNT] = {FOR_EACH_OP(OP_ENTRY)};
