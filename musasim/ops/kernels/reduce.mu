// out[outer, part, inner] = finish(the join of prepare(x) along that part of the line).

#include "lines.h"

constexpr int ACROSS = ROWS ? 1 : PACK, ALONG = ROWS ? PACK : 1;
typedef Pack<Total, ACROSS> Totals;

extern "C" __global__ void __launch_bounds__(THREADS)
reduce(Result* out, const T* x, Total identity, Total terms, const Lines lines) {
    for_each_line<ACROSS>(lines, [&](const Team& team) {
        Totals totals;
#pragma unroll
        for (Total& total : totals.at) total = identity;

        if (team.loose >= 0) totals.at[0] = prepare(x[team.start + team.loose]);
        for_each_load(
            team.begin + team.lane * ALONG, team.end, team.lanes * ALONG,
            [&](Index i) { return load_pack<PACK>(x + team.start + i * team.stride); },
            [&](const Pack<T, PACK>& pack, Index) {
#pragma unroll
                for (int e = 0; e < PACK; e++)
                    totals.at[e % ACROSS] = join(totals.at[e % ACROSS], prepare(pack.at[e]));
            });

        join_columns(
            team, totals, [](Total a, Total b) { return join(a, b); },
            [&](Total total, int e) { out[team.number + e] = finish(total, terms); });
    });
}
