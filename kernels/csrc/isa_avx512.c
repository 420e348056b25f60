#include "isa.h"

#if defined(__x86_64__)
#include "avx512.h"
#define OPS_TABLE ops_avx512
#define VEC_DOT_BYTE_PAIRS(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define VEC_DOT_HALVES(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#include "ops.h"
END_TARGET
#endif
