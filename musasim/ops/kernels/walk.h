// Finds the element with flat index `i` in each of a walk's views, and returns its coordinate
// along one axis. walk.py makes the `Walk`.

template <int Axis = 0, int Views>
DEVICE Index locate(const Walk& walk, Index i, Index (&at)[Views]) {
    Index found = 0;
    constexpr int rank = sizeof walk.extents / sizeof(Divisor);
#pragma unroll
    for (int view = 0; view < Views; view++) at[view] = Index(walk.offsets[view]);
#pragma unroll
    for (int axis = 0; axis < rank; axis++) {
        const Index coordinate = axis == rank - 1 ? i : split_off(i, walk.extents[axis]);
#pragma unroll
        for (int view = 0; view < Views; view++)
            at[view] += coordinate * Index(walk.strides[view][axis]);
        if (axis == Axis) found = coordinate;
    }
    return found;
}
