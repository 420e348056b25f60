#include "isa.h"

#if defined(__x86_64__)
#include "avx512.h"
#define OPS_TABLE ops_avx512_vnni
#define VEC_DOT_BYTES VNNI_DOT
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#include "ops.h"
END_TARGET
#endif
