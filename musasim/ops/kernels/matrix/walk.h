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

// Offsets are summed before they meet a pointer, where they would take 64-bit arithmetic.
template <int COUNT, Access ACCESS, class Of>
DEVICE Pack<Of, COUNT> load_run(const Of* values, Index offset, Index column, Index stride) {
    Pack<Of, COUNT> run;
    if constexpr (ACCESS == PACKED) {
        run = load_pack<COUNT>(values + (offset + column));
    } else {
        UNROLL for (int i = 0; i < COUNT; ++i) {
            run.at[i] = values[offset + (ACCESS == REPEATED ? 0 : (column + i) * stride)];
        }
    }
    return run;
}

template <int COUNT, Access ACCESS, class Of, class Walk>
DEVICE Pack<Of, COUNT> load_run(const Of* values, const Walk& walk, Index row, Index column) {
    return load_run<COUNT, ACCESS>(values, row_offset(walk, row), column, column_stride(walk));
}

// Zeros unless `inside`. The choice is made on whole words, which is far cheaper than on values.
template <int COUNT, Access ACCESS, class Of>
DEVICE Pack<Of, COUNT> load_run_if(bool inside, const Of* values, Index offset, Index column,
                                   Index stride) {
    typedef typename Word<sizeof(Of) * COUNT>::Type Bits;
    Bits bits = {};
    if (inside && ACCESS == PACKED)
        bits = *reinterpret_cast<const Bits*>(values + (offset + column));
    else if (inside) bits = bit_cast<Bits>(load_run<COUNT, ACCESS>(values, offset, column, stride));
    return bit_cast<Pack<Of, COUNT>>(bits);
}

template <Access ACCESS, int COUNT, class Of, class Walk>
DEVICE void store_run(Of* values, const Walk& walk, Index row, Index column,
                      const Pack<Of, COUNT>& run) {
    const Index offset = row_offset(walk, row);
    if constexpr (ACCESS == PACKED) {
        store_pack(values + (offset + column), run);
    } else {
        UNROLL for (int i = 0; i < COUNT; ++i) {
            values[offset + (column + i) * column_stride(walk)] = run.at[i];
        }
    }
}

template <class Of, int COUNT> DEVICE Pack<Of, COUNT> repeated(Of value) {
    Pack<Of, COUNT> run;
    UNROLL for (int i = 0; i < COUNT; ++i) run.at[i] = value;
    return run;
}
