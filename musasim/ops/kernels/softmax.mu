// Softmax along each line, or with LOG its logarithm.

#include "held.h"

// The GPU's own exponential is as good as a 16-bit result can show.
DEVICE f32 exponential(f32 x) { return sizeof(T) == 2 ? quick_exp2(x * LOG2_E) : expf(x); }
DEVICE f64 exponential(f64 x) { return exp(x); }
DEVICE f32 larger(f32 a, f32 b) { return fmaxf(a, b); }
DEVICE f64 larger(f64 a, f64 b) { return fmax(a, b); }
DEVICE f32 log_of_one_plus(f32 x) { return log1pf(x); }
DEVICE f64 log_of_one_plus(f64 x) { return log1p(x); }

// The sum of exp(value - peak). A NaN never becomes the peak, but spoils the sum. For a logarithm
// the peaks are counted apart, so that tiny terms are not lost beside 1.
struct Terms {
    // The lowest finite value: -infinity may come first, and less itself it would be NaN.
    Wide peak = Wide(sizeof(Wide) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308);
    Wide sum = 0, peaks = 0;

    DEVICE void raise_peak(Wide to) {
        if (!(to > peak)) return;
        sum = (sum + peaks) * exponential(peak - to);
        peaks = 0;
        peak = to;
    }

    DEVICE Wide add(Wide value) {
        const Wide term = exponential(value - peak);
        if (LOG && value - peak == 0) peaks += 1;
        else sum += term;
        return term;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
softmax(T* out, const T* x, const Lines lines) {
    for_each_line<1>(lines, [&](const Team& team) {
        const bool has_loose = team.loose >= 0;
        const T loose = x[team.start + maximum<Index>(team.loose, 0)];
        const T* const line = stage(team, x + team.start);
        auto read = [&](Index i) {
            return converted<Wide>(load_pack<PACK>(line + i * team.stride));
        };
        Share<decltype(read)> share(team, read, widen(loose));

        // Held values are searched and then summed. Others are summed while they are searched.
        Terms terms;
        if (HELD) {
            share.each([&](Wide value) { terms.peak = larger(terms.peak, value); });
        } else {
            share.each_pack([&](const Values& values, Index, int) {
                Wide top = terms.peak;
#pragma unroll
                for (Wide value : values.at) top = larger(top, value);
                terms.raise_peak(top);
#pragma unroll
                for (Wide value : values.at) terms.add(value);
            });
            if (has_loose) {
                terms.raise_peak(share.loose);
                terms.add(share.loose);
            }
        }
        const Wide peak = join_lanes(team, terms.peak, [](Wide a, Wide b) { return larger(a, b); });
        terms.raise_peak(peak);
        if (HELD)
            share.each([&](Wide& value) {
                const Wide term = terms.add(value);
                if (!LOG) value = term;
            });
        const Wide sum = sum_lanes(team, terms.sum);
        const Wide norm = LOG ? log_of_one_plus(sum_lanes(team, terms.peaks) - 1 + sum) : 1 / sum;

        if (!team.active) return;
        const auto finish = [&](Wide value) {
            return LOG ? value - peak - norm : (HELD ? value : exponential(value - peak)) * norm;
        };
        share.each_pack([&](Values& values, Index i, int) {
#pragma unroll
            for (Wide& value : values.at) value = finish(value);
            store_pack(out + (team.start + i * team.stride), converted<T>(values));
        });
        if (has_loose) out[team.start + team.loose] = convert<T>(finish(share.loose));
    });
}
