// A lane's share of a line, for kernels that pass over it several times. With HELD packs a lane it
// is read once, into registers; with HELD 0, for lines too long for that, again on every pass.

#include "lines.h"

typedef Pack<Wide, PACK> Values;

template <class From> DEVICE Values load_widened(const From* from) {
    const Pack<From, PACK> pack = load_pack<PACK>(from);
    Values values;
#pragma unroll
    for (int e = 0; e < PACK; e++) values.at[e] = convert<Wide>(pack.at[e]);
    return values;
}

template <class To> DEVICE void store_narrowed(To* to, const Values& values) {
    Pack<To, PACK> pack;
#pragma unroll
    for (int e = 0; e < PACK; e++) pack.at[e] = convert<To>(values.at[e]);
    store_pack(to, pack);
}

// read(offset) gives a pack of the array. `loose` is the value at team.loose, where there is one.
template <class Read> struct Share {
    const Team& team;
    Read read;
    Wide loose;
    Values held[HELD ? HELD : 1];

    DEVICE Share(const Team& team, Read read, Wide loose = 0)
        : team(team), read(read), loose(loose) {
        // Packs past the end read the last one, so that no load waits behind a branch.
        const Index last = maximum<Index>(team.end - PACK, 0);
#pragma unroll
        for (int h = 0; h < HELD; h++)
            held[h] = read(team.start + minimum(place(h), last) * team.stride);
    }

    DEVICE Index place(Index h) const { return team.begin + (h * team.lanes + team.lane) * PACK; }

    // Calls visit(values, their place in the line). Only with HELD is what it does to them kept.
    template <class Visit> DEVICE void each_pack(Visit visit) {
#if HELD
#pragma unroll
        for (int h = 0; h < HELD; h++)
            if (place(h) < team.end) visit(held[h], place(h));
#else
        for_each_load(
            place(0), team.end, team.lanes * PACK,
            [&](Index i) { return read(team.start + i * team.stride); },
            [&](Values values, Index i) { visit(values, i); });
#endif
    }

    // Likewise visit(value), for the loose one too.
    template <class Visit> DEVICE void each(Visit visit) {
        each_pack([&](Values& values, Index) {
#pragma unroll
            for (Wide& value : values.at) visit(value);
        });
        Wide copy = loose;
        if (team.loose >= 0) visit(copy);
        if (HELD) loose = copy;
    }
};
