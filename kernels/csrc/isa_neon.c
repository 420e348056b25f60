#include "isa.h"

#if defined(__aarch64__)
#define OPS_TABLE ops_neon
#define LANES 4
#define ACCUMULATORS 24
#define VEC_FMA(a, b, c) vfmaq_f32(c, a, b)
#define VEC_LOAD_F16(pointer) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(pointer)))
#include "ops.h"
#endif
