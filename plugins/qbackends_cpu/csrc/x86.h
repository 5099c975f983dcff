/* What the x86 kernels share, at either width. */
#ifndef QB_EMULATED
#include <immintrin.h>
#endif

#include "vector.h"

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

/* WIDE multiplies int16 pairs: a quad's even bytes, then its odd bytes. */
#define WIDE_OFFSET 0

INLINE void wide_operands(words quad, words out[2]) {
    out[0] = (words)((shorts)quad & 255);
    out[1] = (words)((shorts)quad >> 8);
}

INLINE void wide_words(const words q[4], words out[2]) {
    out[0] = (q[0] & 0xffff) | q[2] << 16;
    out[1] = (q[1] & 0xffff) | q[3] << 16;
}
