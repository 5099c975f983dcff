/* Vectors of floats to and from tensors of any dtype. */
#ifndef QB_VECTOR_IO_H
#define QB_VECTOR_IO_H

INLINE floats load_floats(const uint8_t *from, int64_t index, int64_t dtype) {
    if (dtype == FLOAT32) return (floats)load_words(from + 4 * index);
    if (dtype == FLOAT16) return load_halves(from + 2 * index);
    return (floats)(load_shorts(from + 2 * index) << 16);
}

INLINE void store_floats(uint8_t *to, int64_t index, qb_dtype dtype, floats values) {
    if (dtype == FLOAT32) {
        store_words(to + 4 * index, (words)values);
    } else if (dtype == FLOAT16) {
        store_halves(to + 2 * index, values);
    } else {
        words bits = (words)values, nan = (words)(values != values);
        store_shorts(to + 2 * index, ((bits + 0x7fff + (bits >> 16 & 1)) | nan) >> 16);
    }
}

#endif
