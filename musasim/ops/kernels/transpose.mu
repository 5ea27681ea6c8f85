// A copy whose two sides are dense along different axes. A tile goes through shared memory, so
// that both its reads and its writes run along memory. `walk` covers the other axes.
//
// Lines of odd length start anywhere. They still move as whole, aligned packs, because each line of
// a tile starts early: by less than MARGIN elements when read, and less than HALO when written.
// HALO is a whole sector, since one that two blocks each write a part of is slow.

#include "walk.h"

// Threads cover the rows of a tile in bands, and then its columns.
constexpr int ROWS = HALO + TILE, PITCH = MARGIN + TILE, READERS = PITCH / READ_PACK;
constexpr int READ_BAND = THREADS / READERS, READS = (ROWS + READ_BAND - 1) / READ_BAND;
constexpr int WRITERS = TILE / WRITE_PACK, WRITE_BAND = THREADS / WRITERS;

// The gaps put the rows that neighbouring threads write from in different banks.
constexpr int GAP = READ_PACK * sizeof(T) < 4 ? 4 / sizeof(T) : READ_PACK;
DEVICE int start_of(u32 row) { return row * PITCH + row / WRITE_PACK * GAP; }

template <int Unit> DEVICE int past(Index place) { return Unit ? place & (Unit - 1) : 0; }

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(T* out, const T* x, const Walk walk, const Plane plane) {
    __shared__ Pack<T, READ_PACK> shared[(ROWS * PITCH + ROWS / WRITE_PACK * GAP) / READ_PACK];
    T* const tile = shared[0].at;
    const Index tiles = Index(walk.count * plane.tiles[0].value * plane.tiles[1].value);
    const Index x_row = Index(plane.x_row), out_column = Index(plane.out_column);

    for (Index number = blockIdx.x; number < tiles; number += gridDim.x) {
        Index rest = number, at[2];
        const Index minor = split_off(rest, plane.tiles[0]);
        const Index major = split_off(rest, plane.tiles[1]);
        const Index row = (plane.rows_first ? minor : major) * TILE - HALO;
        const Index column = (plane.rows_first ? major : minor) * TILE;
        const Index rows = minimum<Index>(Index(plane.rows) - row, ROWS);
        const Index columns = Index(plane.columns) - column;
        locate(walk, rest, at);
        const Index x_corner = at[1] + row * x_row + column;
        const auto margin = [&](int line) { return past<MARGIN>(x_corner + line * x_row); };

        const int top = threadIdx.x / READERS, left = threadIdx.x % READERS * READ_PACK;
        // What is not wanted reads the tensor's start, so that no load waits behind a branch.
        Pack<T, READ_PACK> packs[READS];
        if (top < READ_BAND) {
#pragma unroll
            for (int band = 0; band < READS; band++) {
                const int line = top + band * READ_BAND, first = left - margin(line);
                const Index from = x_corner + line * x_row + first;
                const bool wanted = row + line >= 0 && line < rows && first < columns;
                const bool whole = !MARGIN || from + READ_PACK <= Index(plane.x_size);
                packs[band] = load_pack<READ_PACK>(x + (wanted && whole ? from : 0));
            }
#pragma unroll
            for (int band = 0; band < READS; band++) {
                const int line = top + band * READ_BAND;
                if (line < ROWS) store_pack(tile + start_of(line) + left, packs[band]);
            }
        }
        // The tensor's last elements are no whole pack.
        const Index cut = Index(plane.x_size) & -READ_PACK;
        if (MARGIN && x_corner + maximum<Index>((rows - 1) * x_row, 0) + PITCH > cut) {
            __syncthreads();
            for (int line = threadIdx.x; line < rows; line += THREADS) {
                const Index start = x_corner + line * x_row - margin(line);
                if (cut < start || cut >= start + PITCH) continue;
#pragma unroll 1
                for (Index i = cut; i < Index(plane.x_size); i++)
                    tile[start_of(line) + i - start] = x[i];
            }
        }
        __syncthreads();

        // Bands lie a multiple of HALO apart, so a thread's columns all start equally early.
        const int near = threadIdx.x / WRITERS;
        const Index out_corner = at[0] + (column + near) * out_column + row;
        const int first = HALO + threadIdx.x % WRITERS * WRITE_PACK - past<HALO>(out_corner);
        const bool whole = !HALO || (row + first >= 0 && first + WRITE_PACK <= rows);
        int places[WRITE_PACK];
#pragma unroll
        for (int e = 0; e < WRITE_PACK; e++)
            places[e] = start_of(first + e) + margin(first + e) + near;
#pragma unroll
        for (int across = 0; across < TILE; across += WRITE_BAND) {
            Pack<T, WRITE_PACK> pack;
#pragma unroll
            for (int e = 0; e < WRITE_PACK; e++) pack.at[e] = tile[places[e] + across];
            if (near + across >= columns || first >= rows) continue;
            const Index to = out_corner + across * out_column + first;
            if (whole) store_pack(out + to, pack);
            else
#pragma unroll
                for (int e = 0; e < WRITE_PACK; e++)
                    if (row + first + e >= 0 && first + e < rows) out[to + e] = pack.at[e];
        }
        if (number + gridDim.x < tiles) __syncthreads();
    }
}
