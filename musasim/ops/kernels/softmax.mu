// Softmax along each line, or with LOG its logarithm.

#include "held.h"

// The GPU's own exponential is as good as a 16-bit result can show.
DEVICE f32 exponential(f32 x) { return sizeof(T) == 2 ? __expf(x) : expf(x); }
DEVICE f64 exponential(f64 x) { return exp(x); }
DEVICE f32 larger(f32 a, f32 b) { return fmaxf(a, b); }
DEVICE f64 larger(f64 a, f64 b) { return fmax(a, b); }
DEVICE f32 log_of_one_plus(f32 x) { return log1pf(x); }
DEVICE f64 log_of_one_plus(f64 x) { return log1p(x); }

extern "C" __global__ void __launch_bounds__(THREADS)
softmax(T* out, const T* x, const Lines lines) {
    for_each_line<1>(lines, [&](const Team& team) {
        auto read = [&](Index at) { return load_widened(x + at); };
        const bool has_loose = team.loose >= 0;
        Share<decltype(read)> share(team, read, has_loose ? widen(x[team.start + team.loose]) : 0);

        // A NaN is dropped here, but comes back through the sum.
        Wide peak = Limits<Wide>::lowest();
        share.each([&](Wide value) { peak = larger(peak, value); });
        peak = join_lanes(team, peak, [](Wide a, Wide b) { return larger(a, b); });

        // For a logarithm the peaks are counted apart, so that tiny terms are not lost beside 1.
        Wide sum = 0, peaks = 0;
        share.each([&](Wide& value) {
            const Wide term = exponential(value - peak);
            if (LOG && value - peak == 0) peaks += 1;
            else sum += term;
            if (!LOG) value = term;
        });
        sum = sum_lanes(team, sum);
        const Wide norm = LOG ? log_of_one_plus(sum_lanes(team, peaks) - 1 + sum) : 1 / sum;

        const auto finish = [&](Wide value) {
            return LOG ? value - peak - norm : (HELD ? value : exponential(value - peak)) * norm;
        };
        share.each_pack([&](Values& values, Index i) {
#pragma unroll
            for (Wide& value : values.at) value = finish(value);
            store_narrowed(out + team.start + i * team.stride, values);
        });
        if (has_loose) out[team.start + team.loose] = convert<T>(finish(share.loose));
    });
}
