// Normalises each row of x + shift + residual; with RMS, without centring it. The variance is taken
// about the mean, not from sums of squares, which cancel. With TOTAL, that sum is stored too.
// Only a plain row of x may be RAGGED.
// `sources` has the row of x for each row of the sum, and `targets` the row of `out`. Any argument
// but `out` and x may be null.

#include "held.h"

DEVICE f32 fused(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 fused(f64 a, f64 b, f64 c) { return fma(a, b, c); }

typedef Pack<Weight, PACK> Weights;

// A ragged row's packs are aligned in x, and so lie `skew` elements past those of the weights.
DEVICE Weights load_skewed(const Weight* from, int skew) {
    if (!RAGGED) return load_lasting<PACK>(from);
    constexpr int WORDS = (sizeof(Weights) + 3) / 4;
    const Weights both[2] = {load_pack<PACK>(from - skew), load_pack<PACK>(from - skew + PACK)};
    const int bytes = skew * sizeof(Weight);
    u32 words[2 * WORDS];
    memcpy(words, both, sizeof both);
#pragma unroll
    for (int step = WORDS / 2; step; step /= 2)
#pragma unroll
        for (int w = 0; w < WORDS + step; w++)
            words[w] = bytes & 4 * step ? words[w + step] : words[w];
#pragma unroll
    for (int w = 0; w < WORDS; w++) words[w] = __funnelshift_r(words[w], words[w + 1], 8 * bytes);
    Weights weights;
    memcpy(&weights, words, sizeof weights);
    return weights;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
layer_norm(Result* out, Statistic* means, Statistic* inverse_deviations, Total* totals, const T* x,
           const T* residual, const Weight* __restrict__ scale, const Weight* __restrict__ bias,
           const Wide* __restrict__ shift, const i32* sources, const i32* targets, Wide epsilon,
           Wide inverse_length, const Lines lines) {
    for_each_line<1>(lines, [&](const Team& team) {
        const Index length = Index(lines.length);
        const Index source = SOURCES ? sources[team.number] * length : team.start;
        const Index target = TARGETS ? targets[team.number] * length : team.start;
        const bool has_loose = team.loose >= 0;
        const T loose = x[source + maximum<Index>(team.loose, 0)];
        const T* const line = stage(team, x + source);
        const auto add = [](Values& values, const Values& added) {
#pragma unroll
            for (int e = 0; e < PACK; e++) values.at[e] += added.at[e];
        };
        auto read = [&](Index i) {
            Values values = converted<Wide>(load_pack<PACK>(line + i));
            if (SHIFT) add(values, load_lasting<PACK>(shift + i));
            if (RESIDUAL) add(values, converted<Wide>(load_pack<PACK>(residual + team.start + i)));
            return TOTAL ? converted<Wide>(converted<Total>(values)) : values;
        };
        Share<decltype(read)> share(team, read, widen(loose));

        // With EARLY the weights are asked for now, and arrive while the sums are made.
        Weights scales[EARLY ? HELD : 1], biases[EARLY ? HELD : 1];
        const auto load_weights = [&](Index i, int h) {
            if (SCALE) scales[h] = load_skewed(scale + i, team.begin % PACK);
            if (BIAS) biases[h] = load_skewed(bias + i, team.begin % PACK);
        };
#pragma unroll
        for (int h = 0; h < EARLY * HELD; h++) load_weights(share.readable(h), h);

        // The second step makes it as exact as a division, so that a constant row gives zeros.
        const auto average = [&](Wide own) {
            const Wide sum = sum_lanes(team, own), rough = sum * inverse_length;
            const Wide rest = fused(-rough, Wide(length), sum);
            return rest == rest ? rough + rest * inverse_length : rough;
        };
        Wide mean = 0, squares = 0;
        if (HELD || RMS) {
            if (!RMS) share.each([&](Wide value) { mean += value; });
            if (!RMS) mean = average(mean);
            share.each([&](Wide value) { squares += (value - mean) * (value - mean); });
        } else {
            // In one pass, each lane finds its own mean and spread, about the first of its values.
            const Wide origin = read(share.readable(0)).at[0];
            Wide sum = 0;
            Index count = 0;
            share.each([&](Wide value) {
                count++;
                sum += value - origin;
                squares += (value - origin) * (value - origin);
            });
            const Wide offset = sum / Wide(maximum<Index>(count, 1));
            mean = average(origin * Wide(count) + sum);
            const Wide apart = origin - mean + offset;
            squares = squares - sum * offset + (count ? Wide(count) * apart * apart : 0);
        }
        const Wide variance = sum_lanes(team, squares) * inverse_length + epsilon;
        const Wide inverse = inverse_root(variance);
        if (!team.active) return;
        if (STATISTICS && team.lane == 0) {
            if (means) means[team.number] = convert<Statistic>(mean);
            if (inverse_deviations) inverse_deviations[team.number] = convert<Statistic>(inverse);
        }

        share.each_pack([&](Values& values, Index i, int h) {
            if (!EARLY) load_weights(i, h = 0);
            if (TOTAL) store_pack(totals + team.start + i, converted<Total>(values));
#pragma unroll
            for (int e = 0; e < PACK; e++) {
                Wide& value = values.at[e];
                value = (value - mean) * inverse;
                if (SCALE) value *= convert<Wide>(scales[h].at[e]);
                if (BIAS) value += convert<Wide>(biases[h].at[e]);
            }
            store_pack(out + target + i, converted<Result>(values));
        });
        if (has_loose) {
            const Wide factor = SCALE ? convert<Wide>(scale[team.loose]) : 1;
            const Wide term = BIAS ? convert<Wide>(bias[team.loose]) : 0;
            const Wide normal = (share.loose - mean) * inverse;
            out[target + team.loose] = convert<Result>(normal * factor + term);
        }
    });
}
