// Arithmetic on the four bytes, or the two halves, of a word.
#pragma once

#include <stdint.h>

namespace musa_emu {

template <class Part, class Combine>
unsigned for_each_part(unsigned a, unsigned b, Combine combine) {
    constexpr unsigned BITS = 8 * sizeof(Part), MASK = (1u << BITS) - 1;
    unsigned result = 0;
    for (unsigned shift = 0; shift < 32; shift += BITS)
        result |= (combine(Part(a >> shift), Part(b >> shift)) & MASK) << shift;
    return result;
}

template <class Part>
int saturated(int value) {
    constexpr int RANGE = 1 << 8 * sizeof(Part), LEAST = Part(-1) < 0 ? -RANGE / 2 : 0;
    return value < LEAST ? LEAST : value >= LEAST + RANGE ? LEAST + RANGE - 1 : value;
}

}  // namespace musa_emu

#define MUSA_EMU_PACKED_AS(name, T, result) \
    inline unsigned name(unsigned left, unsigned right) { \
        using Part = T; \
        return musa_emu::for_each_part<Part>(left, right, [](int a, int b) { return result; }); \
    }
#define MUSA_EMU_PACKED(name, kind, result) \
    MUSA_EMU_PACKED_AS(__v##name##4, kind##8_t, result) \
    MUSA_EMU_PACKED_AS(__v##name##2, kind##16_t, result)
#define MUSA_EMU_PACKED_BOTH_SIGNS(name, suffix, result) \
    MUSA_EMU_PACKED(name##s##suffix, int, result) \
    MUSA_EMU_PACKED(name##u##suffix, uint, result)

MUSA_EMU_PACKED(add, uint, a + b)
MUSA_EMU_PACKED(sub, uint, a - b)
MUSA_EMU_PACKED(cmpeq, uint, -(a == b))
MUSA_EMU_PACKED(cmpne, uint, -(a != b))
MUSA_EMU_PACKED_BOTH_SIGNS(add, s, musa_emu::saturated<Part>(a + b))
MUSA_EMU_PACKED_BOTH_SIGNS(sub, s, musa_emu::saturated<Part>(a - b))
MUSA_EMU_PACKED_BOTH_SIGNS(min, , a < b ? a : b)
MUSA_EMU_PACKED_BOTH_SIGNS(max, , a < b ? b : a)
MUSA_EMU_PACKED_BOTH_SIGNS(absdiff, , a < b ? b - a : a - b)
MUSA_EMU_PACKED_BOTH_SIGNS(cmplt, , -(a < b))
MUSA_EMU_PACKED_BOTH_SIGNS(cmple, , -(a <= b))
MUSA_EMU_PACKED_BOTH_SIGNS(cmpgt, , -(a > b))
MUSA_EMU_PACKED_BOTH_SIGNS(cmpge, , -(a >= b))
