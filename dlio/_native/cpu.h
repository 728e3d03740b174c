/* Which instructions an x86-64 CPU has, and its kernel allows.
 *
 * __builtin_cpu_supports knows the newer ones only in newer compilers, and tells no AMD family that came after them.
 */
#ifndef DLIO_CPU_H
#define DLIO_CPU_H

#include <cpuid.h>

enum { CPU_ZEN_5 = 0x1A };

typedef struct {
    int pclmul; /* with SSE 4.2 */
    int avx2;   /* with BMI 1 and 2 */
    int vpclmul;
    int avx512;     /* as of Ice Lake and Zen 4: F, DQ, CD, BW, VL, VBMI and VBMI2 */
    int amd_family; /* 0 for another maker */
} cpu_features;

static inline int cpu_has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static inline cpu_features cpu_detect(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
    cpu_features cpu = {0};
    unsigned a, b, c, d, highest, maker, saved_state;
    __cpuid(0, highest, maker, c, d);
    __cpuid(1, a, b, c, d);
    cpu.amd_family = maker == signature_AMD_ebx ? (a >> 8 & 15) + (a >> 20 & 255) : 0;
    cpu.pclmul = cpu_has_all(c, bit_SSE4_2 | bit_PCLMUL);
    if (highest < 7 || !cpu_has_all(c, bit_OSXSAVE | bit_AVX)) return cpu;
    __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
    __cpuid_count(7, 0, a, b, c, d);
    cpu.avx2 = cpu_has_all(saved_state, YMM_STATE) && cpu_has_all(b, bit_AVX2 | bit_BMI | bit_BMI2);
    cpu.vpclmul = cpu_has_all(c, bit_VPCLMULQDQ);
    cpu.avx512 = cpu.avx2 && cpu_has_all(saved_state, ZMM_STATE) && cpu_has_all(c, bit_AVX512VBMI | bit_AVX512VBMI2) &&
                 cpu_has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    return cpu;
}
#endif
