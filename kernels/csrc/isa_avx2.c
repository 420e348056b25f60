#include "isa.h"

#if defined(__x86_64__)
#define OPS_TABLE ops_avx2
#define LANES 8
#define ACCUMULATORS 12
// Given the choice of three FMA forms and only 16 registers, GCC spills a tile's sums.
#define VEC_FMA_IN_PLACE(sum, a, b)                                                                \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define VEC_FMA _mm256_fmadd_ps
#define VEC_MAX _mm256_max_ps
#define VEC_ANY_ABOVE(a, b) _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ))
#define VEC_LOAD_F16(pointer) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(pointer)))
#define VEC_STREAM _mm256_stream_ps
#define VEC_DOT_BYTE_PAIRS(a, b) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define VEC_DOT_HALVES(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#define VEC_ABS_BYTES(a) _mm256_abs_epi8((__m256i)(a))
#define VEC_NEGATE_WHERE(a, signs) _mm256_sign_epi8((__m256i)(a), (__m256i)(signs))
#define VEC_LOW_BYTES(words)                                                                       \
    _mm256_permutevar8x32_epi32(                                                                   \
        _mm256_shuffle_epi8((__m256i)(words), _mm256_set1_epi32(0x0c080400)),                      \
        _mm256_set1_epi64x(4ll << 32))[0]
#define VEC_LOOK_UP(table, bytes) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(bytes))
BEGIN_TARGET("avx2,fma,f16c")
#include "ops.h"
END_TARGET
#endif
