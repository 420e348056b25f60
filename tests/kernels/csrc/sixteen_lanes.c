// The ops as the AVX-512 BF16 build shapes them, with its dot product in software, so that any
// CPU can test those tiles. It stands in for the portable table.
#include "isa.h"

#define OPS_TABLE ops_portable
#define LANES 16
#define ACCUMULATORS 24
#define HIGH(pairs) ((vec)((uvec)(pairs) & 0xffff0000))
#define LOW(pairs) ((vec)((uvec)(pairs) << 16))
#define VEC_DOT_BF16(sum, a, b) (sum + HIGH(a) * HIGH(b) + LOW(a) * LOW(b))
#include "ops.h"

const op_function ops_avx512_bf16[1], ops_avx512_vnni[1], ops_avx512[1], ops_avx2[1], ops_neon[1];
