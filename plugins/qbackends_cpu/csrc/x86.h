/* What the x86 kernels share, at either width. */
#ifndef QB_EMULATED
#include <immintrin.h>
#endif

#include "vector.h"

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

/* The even bytes and the odd bytes, as int16 with the zero point taken off. */
INLINE void wide_operands(words quad, words zeros, words out[2]) {
    out[0] = (words)(((shorts)quad & 255) - (shorts)zeros);
    out[1] = (words)(((shorts)quad >> 8) - (shorts)zeros);
}

INLINE void wide_words(const words q[4], words out[2]) {
    out[0] = (q[0] & 0xffff) | q[2] << 16;
    out[1] = (q[1] & 0xffff) | q[3] << 16;
}

INLINE words wide_turn(words dot, words zeros, uint32_t sums) {
    (void)zeros, (void)sums;
    return dot;
}
