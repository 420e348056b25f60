#include "isa.h"

#if defined(__aarch64__)
#define OPS_TABLE ops_neon
#define LANES 4
#define ACCUMULATORS 24
#define VEC_FMA(a, b, c) vfmaq_f32(c, a, b)
#define VEC_LOAD_F16(pointer) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(pointer)))
#define VEC_LOOK_UP(table, bytes) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(bytes))
#define SIGNED_DOT
#define VEC_DOT_BYTES(sum, a, b) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b))
#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "ops.h"
END_TARGET
#endif
