/* Which instruction sets this CPU and its operating system can run. */
#include "qb.h"

static bool always(void) { return true; }
static const qb_isa portable = {"portable", always, qb_prepare_portable, qb_multiply_portable,
                                &qb_floats_portable};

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

static bool has_avx512(void) {
    const unsigned needed = bit_AVX512F | bit_AVX512BW | bit_AVX512VL;
    unsigned a, b, c, d;
    return has_avx2() && saves(0xe6) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (b & needed) == needed && (c & bit_AVX512VNNI);
}

static const qb_isa avx2 = {"avx2", has_avx2, qb_prepare_avx2, qb_multiply_avx2, &qb_floats_avx2};
static const qb_isa avx512 = {"avx512vnni", has_avx512, qb_prepare_avx2, qb_multiply_avx512,
                              &qb_floats_avx512};

#ifdef QB_HAS_AVXVNNI
static bool has_avxvnni(void) {
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4);
}

static const qb_isa avxvnni = {"avxvnni", has_avxvnni, qb_prepare_avx2, qb_multiply_avxvnni,
                               &qb_floats_avx2};
const qb_isa *const qb_isas[] = {&avx512, &avxvnni, &avx2, &portable, NULL};
#else
const qb_isa *const qb_isas[] = {&avx512, &avx2, &portable, NULL};
#endif

#elif defined(QB_HAS_NEON)
#ifdef __linux__
#include <sys/auxv.h>
#endif

static bool has_dot_products(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true; /* as on every Apple silicon Mac */
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & 1ul << 20; /* HWCAP_ASIMDDP */
#else
    return false;
#endif
}

static const qb_isa neon = {"neon", has_dot_products, qb_prepare_neon, qb_multiply_neon,
                            &qb_floats_neon};
const qb_isa *const qb_isas[] = {&neon, &portable, NULL};

#else
const qb_isa *const qb_isas[] = {&portable, NULL};
#endif
