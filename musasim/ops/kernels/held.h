// A lane's share of a line, for kernels that pass over it several times. With HELD packs a lane it
// is read once, into registers; with HELD 0, for lines too long for that, again on every pass.
// The first FULL packs of every lane lie inside the line.

#include "lines.h"
#if STAGED && defined(__MUSACC__)
#include <musa_pipeline.h>
#elif STAGED
#include <cuda_pipeline_primitives.h>
#endif

typedef Pack<Wide, PACK> Values;

// With STAGED, a row too long for registers is copied once to shared memory, for the passes to
// read. A lane copies just the packs that it will read, so it need not wait for the others.
DEVICE const T* stage(const Team& team, const T* line) {
#if STAGED
    extern __shared__ __align__(128) u8 shared[];
    // A ragged row's packs are aligned here too.
    T* const staged = (T*)shared + (-team.begin & (PACK - 1));
    // A block that loops may still be reading its last row.
    if (!LANES) __syncthreads();
#pragma unroll 4
    for (Index i = team.begin + team.lane * PACK; i < team.end; i += team.lanes * PACK)
        __pipeline_memcpy_async(staged + i, line + i, sizeof(T) * PACK);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    return staged;
#else
    return line;
#endif
}

// read(i) gives the pack at place i of the line. `loose` is the value at team.loose, if any.
template <class Read> struct Share {
    const Team& team;
    Read read;
    Wide loose;
    Values held[HELD ? HELD : 1];

    DEVICE Share(const Team& team, Read read, Wide loose = 0)
        : team(team), read(read), loose(loose) {
#pragma unroll
        for (int h = 0; h < HELD; h++) held[h] = read(readable(h));
    }

    DEVICE Index place(int h) const { return team.begin + (h * team.lanes + team.lane) * PACK; }
    DEVICE bool has(int h) const { return h < FULL || place(h) < team.end; }
    // A pack past the end stands for the first, so that no load waits behind a branch.
    DEVICE Index readable(int h) const { return has(h) ? place(h) : team.begin; }

    // Calls visit(values, their place in the line, their number among those held). Only with HELD
    // is what it does to them kept.
    template <class Visit> DEVICE void each_pack(Visit visit) {
#if HELD
#pragma unroll
        for (int h = 0; h < HELD; h++)
            if (has(h)) visit(held[h], place(h), h);
#else
        for_each_load(place(0), team.end, team.lanes * PACK, read,
                      [&](Values values, Index i) { visit(values, i, 0); });
#endif
    }

    // Likewise visit(value), for the loose one too.
    template <class Visit> DEVICE void each(Visit visit) {
        each_pack([&](Values& values, Index, int) {
#pragma unroll
            for (Wide& value : values.at) visit(value);
        });
        Wide copy = loose;
        if (team.loose >= 0) visit(copy);
        if (HELD) loose = copy;
    }
};
