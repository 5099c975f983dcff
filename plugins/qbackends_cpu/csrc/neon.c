/* 64-bit ARM with the dot-product extension: Apple silicon, Graviton 2 and later. */
#include "qb.h"

#ifdef QB_HAS_NEON
#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define LANES 4
#define REGISTERS 32
#define TILE 3
#define NARROW_BITS 6
#include "vector.h"

INLINE uint16x4_t load_four(const void *from) { return vreinterpret_u16_u8(vld1_u8(from)); }
INLINE floats load_halves(const void *from) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(load_four(from)));
}

INLINE words load_shorts(const void *from) { return (words)vmovl_u16(load_four(from)); }

INLINE words load_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, 4);
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE void store_halves(void *to, floats values) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)values)));
}

INLINE void store_shorts(void *to, words values) {
    vst1_u8(to, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)values)));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

/* Before clang 16, the intrinsic exists only if the whole file is built for the extension. */
INLINE words narrow_add(words partial, words quad, words x) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(quad), "w"(x));
    return partial;
}

INLINE words narrow_end(words partial, words multiplier) { return partial * (multiplier >> 16); }

/* WIDE multiplies signed bytes: code - 128, by an input's low byte and then by its high byte. */
#define WIDE_OFFSET 128
#define wide_add narrow_add

INLINE void wide_operands(words quad, words out[2]) { out[0] = out[1] = quad ^ 0x80808080u; }

INLINE void wide_words(const words q[4], words out[2]) {
    out[0] = out[1] = (words){0};
    UNROLL for (int run = 0; run < 4; run++) {
        out[0] |= (q[run] & 255) << 8 * run;
        out[1] |= ((q[run] + 128) >> 8 & 255) << 8 * run;
    }
}

typedef uint8x16x4_t table;

INLINE table load_table(const float levels[16]) {
    const uint8_t *bytes = (const uint8_t *)levels;
    return (table){{vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32),
                    vld1q_u8(bytes + 48)}};
}

INLINE void look_up(const table *levels, words quad, words out[4]) {
    const words lane_starts = {0, 0x04040404, 0x08080808, 0x0c0c0c0c};
    UNROLL for (int run = 0; run < 4; run++) {
        /* Four times this run's code in each byte of its lane, then the float's four bytes. */
        uint8x16_t pick = (uint8x16_t)(lane_starts + 0x01010101u * run);
        words offsets = (words)vqtbl1q_u8((uint8x16_t)(quad << 2), pick) + 0x03020100;
        out[run] = (words)vqtbl4q_u8(*levels, (uint8x16_t)offsets);
    }
}

INLINE words look_up_bytes(const uint8_t bytes[16], words quad) {
    return (words)vqtbl1q_u8(vld1q_u8(bytes), (uint8x16_t)quad);
}

/* E4M3 over 256: its bits, moved into place, are those of a float16. */
INLINE void fp8_operands(words quad, words out[4]) {
    UNROLL for (int run = 0; run < 4; run++) {
        const words moved = (words)((ints)(quad << (24 - 8 * run)) >> 17) & 0xbf80;
        out[run] = (words)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)moved)));
    }
}

INLINE words nearest(floats values) { return (words)vcvtnq_s32_f32((float32x4_t)values); }
INLINE words larger(words a, words b) { return (words)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b); }
INLINE uint32_t largest(words a) { return vmaxvq_u32((uint32x4_t)a); }
INLINE uint32_t total(words a) { return a[0] + a[1] + a[2] + a[3]; }

#define PREPARE qb_prepare_neon
#define MULTIPLY qb_multiply_neon
#define FLOAT_KERNELS qb_floats_neon
#include "vector_decoder.h"
#include "vector_multiply.h"
#include "vector_prepare.h"
#endif
