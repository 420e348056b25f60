// What the two AVX-512 builds share.
#define LANES 16
#define ACCUMULATORS 24
#define VEC_FMA _mm512_fmadd_ps
#define VEC_MAX _mm512_max_ps
#define VEC_LOAD_F16(pointer) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(pointer)))
