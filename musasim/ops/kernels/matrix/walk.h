// Addressing. Shapes arrive as arguments, so one compiled kernel serves every size.
// A walk (walk.py) is a tensor seen as a matrix, whose row number may have several digits.

#define UNROLL _Pragma("unroll")

DEVICE Index lesser(Index a, Index b) { return a < b ? a : b; }

template <class Walk> DEVICE Index row_offset(const Walk& walk, Index row) {
    constexpr int RANK = sizeof(walk.axes) / sizeof(walk.axes[0]) - 1;
    Index offset = walk.offset;
    UNROLL for (int axis = RANK - 1; axis > 0; --axis) {
        offset += split_off(row, walk.axes[axis].extent) * walk.axes[axis].stride;
    }
    return RANK ? offset + row * walk.axes[0].stride : offset;
}

template <class Walk> DEVICE Index column_stride(const Walk& walk) {
    return walk.axes[sizeof(walk.axes) / sizeof(walk.axes[0]) - 1].stride;
}

// How a run of neighbouring columns lies in memory.
enum Access { REPEATED, PACKED, STRIDED };

template <int COUNT, Access ACCESS, class Of>
DEVICE Pack<Of, COUNT> load_run(const Of* row, Index column, Index stride) {
    if (ACCESS == PACKED) return load_pack<COUNT>(row + column);
    Pack<Of, COUNT> run;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        run.at[i] = row[ACCESS == REPEATED ? 0 : (column + i) * stride];
    }
    return run;
}

template <int COUNT, Access ACCESS, class Of, class Walk>
DEVICE Pack<Of, COUNT> load_run(const Of* values, const Walk& walk, Index row, Index column) {
    return load_run<COUNT, ACCESS>(values + row_offset(walk, row), column, column_stride(walk));
}

template <Access ACCESS, int COUNT, class Of, class Walk>
DEVICE void store_run(Of* values, const Walk& walk, Index row, Index column,
                      const Pack<Of, COUNT>& run) {
    values += row_offset(walk, row);
    if (ACCESS == PACKED) return store_pack(values + column, run);
    UNROLL for (int i = 0; i < COUNT; ++i) values[(column + i) * column_stride(walk)] = run.at[i];
}

template <class Of, int COUNT> DEVICE Pack<Of, COUNT> repeated(Of value) {
    Pack<Of, COUNT> run;
    UNROLL for (int i = 0; i < COUNT; ++i) run.at[i] = value;
    return run;
}
