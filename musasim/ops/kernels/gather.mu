// out[o, c, :] = x[o, indices[o, c, 0], ..., indices[o, c, DEPTH - 1], :], in packs of PACK.
// With `index_step` 0, every `o` uses the same indices. One that is out of range gives zeros.

extern "C" __global__ void __launch_bounds__(THREADS)
gather(T* out, const T* x, const Position* indices, const Lookup lookup) {
    const Index count = Index(lookup.packs), tile = THREADS * UNROLL;
    for (Index first = blockIdx.x * tile + threadIdx.x; first < count; first += gridDim.x * tile) {
        Pack<T, PACK> packs[UNROLL] = {};
        Index row, inner;
        bool inside;
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            // In LONG rows, a thread's next pack is most often in the row of its last.
            if (!LONG || !u || (inner += THREADS) >= Index(lookup.inner.value)) {
                row = minimum<Index>(first + u * THREADS, count - 1);
                inner = split_off(row, lookup.inner);
                const Index chosen = split_off(row, lookup.chosen);
                const auto position = indices + row * Index(lookup.index_step) + chosen * DEPTH;
                inside = true;
#pragma unroll
                for (int axis = 0; axis < DEPTH; axis++) {
                    const i64 extent = lookup.extents[axis];
                    const i64 at = position[axis] + (position[axis] < 0 ? extent : 0);
                    inside = inside && u64(at) < u64(extent);
                    row = row * Index(extent) + (inside ? Index(at) : 0);
                }
            }
            if (inside)
                packs[u] = load_pack<PACK>(x + (row * Index(lookup.inner.value) + inner) * PACK);
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            const Index i = first + u * THREADS;
            if (i < count) store_pack(out + i * PACK, packs[u]);
        }
    }
}
