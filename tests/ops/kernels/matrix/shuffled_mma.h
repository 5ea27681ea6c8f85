// NVIDIA's matrix instructions by shuffles, after the PTX manual, for the emulator.

typedef Pack<u32, 4> Blocks;

template <bool TRANSPOSED> DEVICE Blocks load_blocks(const T* row) {
    const int lane = threadIdx.x % 32, line = lane / 4, pair = lane % 4 * 2;
    Pack<T, 8> values;
    for (int i = 0; i < 8; ++i) {
        const int from = i / 2 * 8 + (TRANSPOSED ? pair + i % 2 : line);
        const T* const taken = reinterpret_cast<const T*>(__shfl_sync(~0u, u64(row), from));
        values.at[i] = taken[TRANSPOSED ? line : pair + i % 2];
    }
    return bit_cast<Blocks>(values);
}

DEVICE f32 dot_with(u32 own, int own_lane, u32 other, int other_lane) {
    const auto a = bit_cast<Pack<T, 2>>(__shfl_sync(~0u, own, own_lane));
    const auto b = bit_cast<Pack<T, 2>>(__shfl_sync(~0u, other, other_lane));
    return widen(a.at[0]) * widen(b.at[0]) + widen(a.at[1]) * widen(b.at[1]);
}

__device__ void multiply_add(f32* upper, f32* lower, const Blocks& left, const u32* right) {
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 16; ++i) {
        const int k = i % 4, block = i / 4 % 2, column = i / 8;
        const int row_lane = lane / 4 * 4 + k, column_lane = (lane % 4 * 2 + column) * 4 + k;
        upper[column] += dot_with(left.at[2 * block], row_lane, right[block], column_lane);
        lower[column] += dot_with(left.at[2 * block + 1], row_lane, right[block], column_lane);
    }
}

DEVICE u32 rounded_pair(const f32* pair) {
    return bit_cast<u32>(Pack<T, 2>{{convert<T>(pair[0]), convert<T>(pair[1])}});
}
