/* The decoder's float kernels on the compiler's generic vectors, for any processor. */
#define TARGET
#define LANES 4
#define REGISTERS 16
#include "vector.h"

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

INLINE floats load_halves(const void *from) {
    floats out = {0};
    EACH_LANE out[lane] = qb_load(from, lane, FLOAT16);
    return out;
}

INLINE words load_shorts(const void *from) {
    uint16_t shorts[LANES];
    memcpy(shorts, from, sizeof shorts);
    return (words){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE void store_halves(void *to, floats values) {
    EACH_LANE qb_store(to, lane, FLOAT16, values[lane]);
}

INLINE void store_shorts(void *to, words values) {
    uint16_t shorts[LANES];
    EACH_LANE shorts[lane] = (uint16_t)values[lane];
    memcpy(to, shorts, sizeof shorts);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    EACH_LANE c[lane] = qb_multiply_add(a[lane], b[lane], c[lane]);
    return c;
}

#define FLOAT_KERNELS qb_floats_portable
#include "vector_decoder.h"
