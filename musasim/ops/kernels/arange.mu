#include "functions.h"

extern "C" __global__ void arange(T* out, Step start, Step delta, i64 count) {
    FOR_EACH(i, count)
        out[i] = convert<T>(Step(wrapping(start) + wrapping(Step(i)) * wrapping(delta)));
}
