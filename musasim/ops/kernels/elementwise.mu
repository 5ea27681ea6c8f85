// out = compute(inputs), over strided views. A thread loads UNROLL packs of PACK elements before
// it uses any. INPUTS lists each input's number, type and pack: 1 if it is broadcast along a pack.

#include "walk.h"

#define PARAMETER(n, Type, width) const Type *in##n,
#define DECLARE(n, Type, width) Pack<Type, width> x##n[UNROLL];
#define LOAD(n, Type, width) x##n[u] = load_pack<width>(in##n + at[n]);

extern "C" __global__ void __launch_bounds__(THREADS)
elementwise(Result* out, INPUTS(PARAMETER) const Walk walk) {
    const Index count = Index(walk.count / PACK), tile = THREADS * UNROLL;
    for (Index first = blockIdx.x * tile + threadIdx.x; first < count; first += gridDim.x * tile) {
        INPUTS(DECLARE)
        Index to[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            Index at[VIEWS];
            locate(walk, minimum<Index>(first + u * THREADS, count - 1) * PACK, at);
            to[u] = at[0];
            INPUTS(LOAD)
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            Pack<Result, PACK> y;
#pragma unroll
            for (int e = 0; e < PACK; e++) y.at[e] = compute(ARGUMENTS);
            if (first + u * THREADS < count) store_pack(out + to[u], y);
        }
    }
}
