// A copy whose two sides are dense along different axes. A tile goes through shared memory, so
// that both its reads and its writes run along memory. `walk` covers the other axes.

#include "walk.h"

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(T* out, const T* x, const Walk walk, const Plane plane) {
    // The extra word puts the elements of a column in different banks.
    __shared__ T tile[TILE][TILE + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
    constexpr int across = TILE / PACK, down = THREADS / across;
    const int lane = threadIdx.x % across * PACK, line = threadIdx.x / across;
    const Index tiles = Index(walk.count * plane.row_tiles.value * plane.column_tiles.value);

    for (Index number = blockIdx.x; number < tiles; number += gridDim.x) {
        Index rest = number, at[2];
        const Index column = split_off(rest, plane.column_tiles) * TILE;
        const Index row = split_off(rest, plane.row_tiles) * TILE;
        const Index rows = Index(plane.rows) - row, columns = Index(plane.columns) - column;
        locate(walk, rest, at);
        const T* from = x + at[1] + column + lane;
        T* to = out + at[0] + row + lane;

        Pack<T, PACK> packs[TILE / down] = {};
#pragma unroll
        for (int i = 0; i < TILE / down; i++) {
            const int r = line + i * down;
            if (r < rows && lane < columns)
                packs[i] = load_pack<PACK>(from + (row + r) * Index(plane.x_row));
        }
#pragma unroll
        for (int i = 0; i < TILE / down; i++)
#pragma unroll
            for (int e = 0; e < PACK; e++) tile[line + i * down][lane + e] = packs[i].at[e];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILE / down; i++) {
            const int c = line + i * down;
            Pack<T, PACK> pack;
#pragma unroll
            for (int e = 0; e < PACK; e++) pack.at[e] = tile[lane + e][c];
            if (c < columns && lane < rows)
                store_pack(to + (column + c) * Index(plane.out_column), pack);
        }
        __syncthreads();
    }
}
