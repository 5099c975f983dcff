/* Which instruction sets this CPU and its operating system can run. */
#include "qb.h"

static bool always(void) { return true; }
static const qb_isa portable = {"portable", always, qb_prepare_portable, qb_multiply_portable};

#if defined(__x86_64__)
#include <cpuid.h>

/* Whether the operating system saves these register files on a task switch. */
static bool saves(unsigned files) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & files) == files;
}

static bool has_avx2(void) {
    const unsigned needed = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & needed) == needed && saves(0x6) &&
           __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}

static const qb_isa avx2 = {"avx2", has_avx2, qb_prepare_avx2, qb_multiply_avx2};
const qb_isa *const qb_isas[] = {&avx2, &portable, NULL};

#else
const qb_isa *const qb_isas[] = {&portable, NULL};
#endif
