/* Vector types. Define LANES (32-bit lanes in a register) and TARGET before including this.
 *
 * An instruction set then supplies these, and includes vector_multiply.h:
 *     TILE, REGISTERS      rows that are multiplied at once; vector registers
 *     load_halves, load_shorts, load_bytes, store_halves, store_shorts
 *     multiply_add         fused
 *     narrow_add, narrow_end
 *     NARROW_BITS          the widest codes of which narrow_add can sum a whole chunk
 *     WIDE_OFFSET, wide_operands, wide_add
 *     table, load_table, look_up, look_up_bytes, fp8_operands
 * vector_decoder.h needs only REGISTERS, the loads and stores, and multiply_add.
 * For vector_prepare.h it adds nearest, larger, largest, total and wide_words.
 */
#include "floats.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
/* Given a count, clang unrolls each helper that often before it is inlined, which takes minutes. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

enum { VECTORS = PANEL / LANES };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

typedef words unaligned __attribute__((aligned(1), may_alias));

INLINE words load_words(const void *from) { return *(const unaligned *)from; }
INLINE void store_words(void *to, words value) { *(unaligned *)to = value; }

INLINE words spread(uint32_t word) { return (words){0} + word; }

/* Holds a value in a register here. Left alone, compilers regroup long chains of integer
 * additions, and then spill the terms. */
INLINE words pinned(words value) {
#if defined(QB_EMULATED)
#elif defined(__x86_64__)
    __asm__("" : "+v"(value));
#else
    __asm__("" : "+w"(value));
#endif
    return value;
}
