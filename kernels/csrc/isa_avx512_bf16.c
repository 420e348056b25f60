#include "isa.h"

#ifdef WITH_AVX512_BF16
#include "avx512.h"
#define OPS_TABLE ops_avx512_bf16
#define VEC_DOT_BF16(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define VEC_DOT_BYTES VNNI_DOT
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,fma,f16c")
#include "ops.h"
END_TARGET
#endif
