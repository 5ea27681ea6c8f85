// Finds the element with flat index `i` in each of a walk's views. walk.py makes the `Walk`.

template <int Views> DEVICE void locate(const Walk& walk, Index i, Index (&at)[Views]) {
    constexpr int rank = sizeof walk.extents / sizeof(Divisor);
#pragma unroll
    for (int view = 0; view < Views; view++) at[view] = Index(walk.offsets[view]);
#pragma unroll
    for (int axis = 0; axis < rank; axis++) {
        const Index coordinate = axis == rank - 1 ? i : split_off(i, walk.extents[axis]);
#pragma unroll
        for (int view = 0; view < Views; view++)
            at[view] += coordinate * Index(walk.strides[view][axis]);
    }
}
