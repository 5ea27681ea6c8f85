// Joins the moments [batch, parts, channels] that `moments` found over `pieces` into each group's
// mean and inverse deviation, stored for each of its channels. A line here is one group's moments.

#include "sums.h"

extern "C" __global__ void __launch_bounds__(THREADS)
group_statistics(Wide* means, Wide* inverses, const Wide* part_means, const Wide* part_squares,
                 Wide epsilon, const Divisor groups, const Divisor width, const Lines pieces,
                 const Lines lines) {
    for_each_line<1>(lines, [&](const Team& team) {
        const Index channels = Index(pieces.inner.value), span = Index(pieces.span);
        Index sample = team.number;
        const Index channel = split_off(sample, groups) * Index(width.value);
        const Index first = sample * Index(pieces.parts.value) * channels + channel;
        const Wide origin = part_means[first];
        Sums sums = {};
#pragma unroll 4
        for (Index i = team.lane; i < team.end; i += team.lanes) {
            Index part = i;
            const Index column = split_off(part, width), at = first + part * channels + column;
            const Wide count = Wide(minimum(span, Index(pieces.length) - part * span));
            const Wide apart = part_means[at] - origin;
            sums = sums + Sums{count * apart, part_squares[at] + count * apart * apart};
        }
        sums = sum_lanes(team, sums);
        const Wide count = Wide(pieces.length * width.value), offset = sums.plain / count;
        const Wide inverse = inverse_root(sums.about(offset) / count + epsilon);
        for (Index i = team.lane; i < Index(width.value) && team.active; i += team.lanes) {
            const Index at = sample * channels + channel + i;
            means[at] = origin + offset;
            inverses[at] = inverse;
        }
    });
}
