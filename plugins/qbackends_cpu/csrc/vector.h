/* Vector types. Define LANES (32-bit lanes in a register) and TARGET before including this.
 *
 * An instruction set then supplies these, and includes vector_multiply.h:
 *     TILE                              rows that are multiplied at once
 *     load_halves, load_shorts, load_bytes, store_halves, store_shorts
 *     multiply_add                      fused
 *     narrow_begin, narrow_add, narrow_end
 *     wide_operands, wide_add, wide_turn
 *     table, load_table, look_up
 * For vector_prepare.h it adds nearest, larger, largest, total and wide_words.
 */
#include "floats.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 32")

enum { VECTORS = PANEL / LANES };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE words load_words(const void *from) {
    words value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE words spread(uint32_t word) { return (words){0} + word; }
INLINE floats spread_float(float value) { return value - (floats){0}; }
