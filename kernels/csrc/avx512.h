// What the AVX-512 builds share.
#define LANES 16
#define ACCUMULATORS 24
#define VEC_FMA _mm512_fmadd_ps
#define VEC_MAX _mm512_max_ps
#define VEC_ANY_ABOVE(a, b) _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ)
#define VEC_LOAD_F16(pointer) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(pointer)))
#define VEC_LOW_BYTES(words) _mm512_cvtepi32_epi8((__m512i)(words))
#define VEC_STREAM _mm512_stream_ps
#define VEC_LOOK_UP(table, bytes) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(bytes))
// As an intrinsic, GCC copies the sum to another register and back.
#define VNNI_DOT(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
