#include "isa.h"

#if defined(__x86_64__)
#include "avx512.h"
#define OPS_TABLE ops_avx512
#define VEC_DOT_BYTE_PAIRS(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define VEC_DOT_HALVES(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define VEC_ABS_BYTES(a) _mm512_abs_epi8((__m512i)(a))
#define VEC_NEGATE_WHERE(a, signs)                                                                 \
    _mm512_mask_sub_epi8((__m512i)(a), _mm512_movepi8_mask((__m512i)(signs)),                      \
                         _mm512_setzero_si512(), (__m512i)(a))
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#include "ops.h"
END_TARGET
#endif
