// out = compute(inputs), over strided views. A thread takes UNROLL packs of PACK elements, which
// lie `apart` along the walk's axis AXIS, and loads them all before it uses any. INPUTS lists each
// input's number, type, load, pack and count of packs: either is 1 if it is broadcast that way.

#include "walk.h"

#define PARAMETER(n, Type, load, width, depth) const Type *in##n,
#define DECLARE(n, Type, load, width, depth) Pack<Type, width> x##n[depth];
#define LOAD(n, Type, load, width, depth) \
    if (u < depth) x##n[u] = load<width>(in##n + place(n, u && u * gap < left ? u : 0));

extern "C" __global__ void __launch_bounds__(THREADS)
elementwise(Result* out, INPUTS(PARAMETER) Index threads, const Divisor apart, const Walk walk) {
    Walk firsts = walk;
    if (UNROLL > 1) firsts.extents[AXIS] = apart;
    const Index gap = Index(apart.value);
    FOR_EACH(i, threads) {
        Index at[VIEWS];
        const Index left = Index(walk.extents[AXIS].value) - locate<AXIS>(firsts, i * PACK, at);
        const auto place = [&](int view, int u) {
            return at[view] + u * (gap * Index(walk.strides[view][AXIS]));
        };
        INPUTS(DECLARE)
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            INPUTS(LOAD)
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            Pack<Result, PACK> y;
#pragma unroll
            for (int e = 0; e < PACK; e++) y.at[e] = compute(ARGUMENTS);
            if (!u || u * gap < left) store_pack(out + place(0, u), y);
        }
    }
}
