// The k best elements of each part of each line, best first, and their places in the line.
// Every lane finds the best of its own elements. Then, k times, the team takes the best of those,
// and searches together among the winning lane's elements for that lane's next. Values may be null.

#include "keys.h"
#include "lines.h"

struct Candidate {
    Key key;
    Index place;
};

DEVICE bool beats(const Candidate& a, const Candidate& b) {
    return a.key > b.key || (a.key == b.key && (LAST ? a.place > b.place : a.place < b.place));
}
DEVICE Candidate better(const Candidate& a, const Candidate& b) { return beats(a, b) ? a : b; }

extern "C" __global__ void __launch_bounds__(THREADS)
select_best(T* values, Position* places, const T* x, i32 k, const Lines lines) {
    const Candidate nobody = {0, LAST ? Index(-1) : Limits<Index>::highest()};
    const auto join = [](Candidate a, Candidate b) { return better(a, b); };
    for_each_line<1>(lines, [&](const Team& team) {
        const T* line = x + team.start;
        const Index step = team.lanes * PACK, own = team.begin + team.lane * PACK;

        // Places only rise here, so keys alone decide. The worst key goes to the first element.
        Candidate mine = own < team.end ? Candidate{0, own} : nobody;
        for_each_load(
            own, team.end, step, [&](Index i) { return load_pack<PACK>(line + i * team.stride); },
            [&](const Pack<T, PACK>& pack, Index i) {
#pragma unroll
                for (int e = 0; e < PACK; e++) {
                    const Key key = key_of(pack.at[e]);
                    if (LAST ? key >= mine.key : key > mine.key) mine = {key, i + e};
                }
            });

        const Index first_out = (team.number - team.inner) * k + team.inner;
        for (int rank = 0;;) {
            const Candidate winner = join_lanes(team, mine, join);
            if (team.active && team.lane == 0) {
                const Index to = first_out + rank * team.stride;
                places[to] = Position(winner.place);
                if (values) values[to] = line[winner.place * team.stride];
            }
            if (++rank == k) break;

            const int owner = int((winner.place - team.begin) / PACK) & (team.lanes - 1);
            Candidate next = nobody;
            for (Index n = team.lane;; n += team.lanes) {
                const Index i = team.begin + owner * PACK + n / PACK * step + n % PACK;
                if (i >= team.end) break;
                const Candidate other = {key_of(line[i * team.stride]), i};
                if (beats(winner, other)) next = better(other, next);
            }
            next = join_lanes(team, next, join);
            if (team.lane == owner) mine = next;
        }
    });
}
