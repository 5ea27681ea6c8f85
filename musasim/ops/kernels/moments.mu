// The mean of each part of each line, and its sum of squares about that mean.

#include "sums.h"

extern "C" __global__ void __launch_bounds__(THREADS)
moments(Wide* means, Wide* squares, const T* x, const Lines lines) {
    for_each_line<PACK>(lines, [&](const Team& team) {
        const auto place = [&](Index i) { return x + (team.start + i * team.stride); };
        const Pack<T, PACK> origins = load_pack<PACK>(place(team.begin));
        Pack<Sums, PACK> sums = {};
        for_each_load(
            team.begin + team.lane, team.end, team.lanes,
            [&](Index i) { return load_pack<PACK>(place(i)); },
            [&](const Pack<T, PACK>& pack, Index) {
#pragma unroll
                for (int e = 0; e < PACK; e++) {
                    const Wide apart = widen(pack.at[e]) - widen(origins.at[e]);
                    sums.at[e].plain += apart;
                    sums.at[e].squares += apart * apart;
                }
            });
        const auto add = [](Sums a, Sums b) { return a + b; };
        join_columns(team, sums, add, [&](Sums total, int e) {
            const Wide offset = total.plain / Wide(team.end - team.begin);
            means[team.number + e] = widen(place(team.begin)[e]) + offset;
            squares[team.number + e] = total.about(offset);
        });
    });
}
