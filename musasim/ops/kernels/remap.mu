// A gather along several axes at once. An axis with a table takes its coordinates in x from it.

extern "C" __global__ void remap(T* out, const T* x, const Index* tables, const Axes axes) {
    constexpr int rank = sizeof axes.extents / sizeof(Divisor);
    FOR_EACH(i, axes.count / PACK) {
        Index rest = i * PACK, from = 0;
#pragma unroll
        for (int axis = rank - 1; axis >= 0; axis--) {
            const Index coordinate = split_off(rest, axes.extents[axis]);
            const Index table = Index(axes.tables[axis]), stride = Index(axes.strides[axis]);
            from += (table < 0 ? coordinate : tables[table + coordinate]) * stride;
        }
        store_pack(out + i * PACK, load_pack<PACK>(x + from));
    }
}
