// A copy whose two sides are dense along different axes. A tile goes through shared memory, so
// that both its reads and its writes run along memory. `walk` covers the other axes.

#include "walk.h"

// Threads cover a tile in bands of whole lines, with Count elements to a thread.
template <int Count> struct Bands {
    static constexpr int across = TILE / Count, height = THREADS / across, count = TILE / height;
    static DEVICE int first() { return threadIdx.x % across * Count; }
    static DEVICE int line(int band) { return threadIdx.x / across + band * height; }
};
typedef Bands<READ_PACK> Reading;
typedef Bands<WRITE_PACK> Writing;

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(T* out, const T* x, const Walk walk, const Plane plane) {
    // The extra word puts the elements of a column in different banks.
    __shared__ T tile[TILE][TILE + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
    const Index tiles = Index(walk.count * plane.row_tiles.value * plane.column_tiles.value);

    for (Index number = blockIdx.x; number < tiles; number += gridDim.x) {
        Index rest = number, at[2];
        const Index column = split_off(rest, plane.column_tiles) * TILE;
        const Index row = split_off(rest, plane.row_tiles) * TILE;
        const Index rows = Index(plane.rows) - row, columns = Index(plane.columns) - column;
        locate(walk, rest, at);
        const T* from = x + at[1] + row * Index(plane.x_row) + column + Reading::first();
        T* to = out + at[0] + column * Index(plane.out_column) + row + Writing::first();

        Pack<T, READ_PACK> packs[Reading::count] = {};
#pragma unroll
        for (int band = 0; band < Reading::count; band++)
            if (Reading::line(band) < rows && Reading::first() < columns)
                packs[band] = load_pack<READ_PACK>(from + Reading::line(band) * Index(plane.x_row));
#pragma unroll
        for (int band = 0; band < Reading::count; band++)
#pragma unroll
            for (int e = 0; e < READ_PACK; e++)
                tile[Reading::line(band)][Reading::first() + e] = packs[band].at[e];
        __syncthreads();
#pragma unroll
        for (int band = 0; band < Writing::count; band++) {
            const int line = Writing::line(band);
            Pack<T, WRITE_PACK> pack;
#pragma unroll
            for (int e = 0; e < WRITE_PACK; e++) pack.at[e] = tile[Writing::first() + e][line];
            if (line < columns && Writing::first() < rows)
                store_pack(to + line * Index(plane.out_column), pack);
        }
        __syncthreads();
    }
}
