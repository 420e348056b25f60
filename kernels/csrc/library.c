// The entry points, and the choice of instruction set.
#include <stddef.h>
#include <string.h>

#include "calls.h"
#include "threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const op_function ops_avx512_bf16[], ops_avx512_vnni[], ops_avx512[], ops_avx2[], ops_neon[],
    ops_portable[];

typedef struct {
    const char *name;
    const op_function *ops;
} isa;

static isa found[6]; // best first, and ended by a null name

__attribute__((constructor)) static void find_isas(void) {
    int count = 0;
#if defined(__x86_64__)
    __builtin_cpu_init();
    unsigned eax, ebx, ecx, edx;
    int f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    int avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    int vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef WITH_AVX512_BF16
    if (vnni && __builtin_cpu_supports("avx512bf16"))
        found[count++] = (isa){"avx512_bf16", ops_avx512_bf16};
#endif
    if (vnni) found[count++] = (isa){"avx512_vnni", ops_avx512_vnni};
    if (avx512) found[count++] = (isa){"avx512", ops_avx512};
    if (avx2) found[count++] = (isa){"avx2", ops_avx2};
#elif defined(__aarch64__) && defined(__linux__)
    // On an older core, the portable ops are compiled to NEON too.
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = (isa){"neon", ops_neon};
#elif defined(__aarch64__)
    found[count++] = (isa){"neon", ops_neon};
#endif
    found[count] = (isa){"portable", ops_portable};
}

const char *splitserve_isa_name(int64_t index) { return found[index].name; }

int64_t splitserve_op_id(const char *name, int64_t args_size) {
#define MATCH(op)                                                                                  \
    if (strcmp(name, #op) == 0 && args_size == sizeof(op##_args)) return OP_##op;
    FOR_EACH_OP(MATCH)
    return -1;
}

void splitserve_run(int64_t isa, int64_t threads, const call *calls, int64_t count) {
    const op_function *ops = found[isa].ops;
    team_begin(threads);
    for (int64_t i = 0; i < count; i++) ops[calls[i].op](calls[i].args);
    team_end();
}
