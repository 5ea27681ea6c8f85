// Normalises each row of x + residual; with RMS, without centring it. The variance is taken about
// the mean, not from sums of squares, which cancel. Scale, bias and the statistics may be null.

#include "held.h"

extern "C" __global__ void __launch_bounds__(THREADS)
layer_norm(Result* out, Statistic* means, Statistic* inverse_deviations, const T* x,
           const T* residual, const Weight* scale, const Weight* bias, Wide epsilon,
           const Lines lines) {
    for_each_line<1>(lines, [&](const Team& team) {
        auto read = [&](Index at) {
            Values values = widened(load_pack<PACK>(x + at));
            if (RESIDUAL) {
                const Values added = widened(load_pack<PACK>(residual + at));
#pragma unroll
                for (int e = 0; e < PACK; e++) values.at[e] += added.at[e];
            }
            return values;
        };
        Share<decltype(read)> share(team, read);

        Wide mean = 0, squares = 0;
        if (!RMS) {
            share.each([&](Values& values, Index) {
#pragma unroll
                for (Wide value : values.at) mean += value;
            });
            mean = sum_lanes(team, mean) / Wide(lines.length);
        }
        share.each([&](Values& values, Index) {
#pragma unroll
            for (Wide value : values.at) squares += (value - mean) * (value - mean);
        });
        const Wide variance = sum_lanes(team, squares) / Wide(lines.length) + epsilon;
        const Wide inverse = sizeof(Wide) == 4 ? 1 / sqrtf(variance) : Wide(1 / sqrt(f64(variance)));
        if (team.active && team.lane == 0) {
            if (means) means[team.number] = convert<Statistic>(mean);
            if (inverse_deviations) inverse_deviations[team.number] = convert<Statistic>(inverse);
        }

        share.each([&](Values& values, Index i) {
            Values factors = {}, terms = {};
            if (SCALE) factors = widened(load_pack<PACK>(scale + i));
            if (BIAS) terms = widened(load_pack<PACK>(bias + i));
#pragma unroll
            for (int e = 0; e < PACK; e++)
                values.at[e] = (values.at[e] - mean) * inverse * (SCALE ? factors.at[e] : 1) + terms.at[e];
            store_narrowed(out + team.start + i, values);
        });
    });
}
