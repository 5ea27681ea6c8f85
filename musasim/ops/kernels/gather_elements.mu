// Each element comes from its own place along one axis, which `walk` does not move along.

#include "walk.h"

extern "C" __global__ void gather_elements(T* out, const T* x, const Position* indices,
                                           const Walk walk, i64 extent, i64 stride) {
    FOR_EACH(i, walk.count) {
        Index start[1];
        locate(walk, i, start);
        const i64 at = indices[i] + (indices[i] < 0 ? extent : 0);
        out[i] = u64(at) < u64(extent) ? x[start[0] + Index(at) * Index(stride)] : T(0);
    }
}
