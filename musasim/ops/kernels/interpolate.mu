// Along the middle axes of [outer, height, width, inner], each output is a weighted sum of ROW_TAPS
// by COLUMN_TAPS inputs. The tables hold the rows' taps, and then the columns'. A thread works on
// PLANES values of `outer`, which share their taps.

extern "C" __global__ void __launch_bounds__(THREADS)
interpolate(Result* out, const T* __restrict__ x, const Index* places, const Wide* weights,
            const Planes planes) {
    const Index inner = Index(planes.inner.value), width = Index(planes.lengths[1]);
    const Index plane = Index(planes.lengths[0]) * width * inner;
    const Index out_plane = Index(planes.outputs[0].value * planes.outputs[1].value) * inner;
    FOR_EACH(i, planes.threads) {
        Index group = i * PACK;
        const Index channel = split_off(group, planes.inner);
        const Index column = split_off(group, planes.outputs[1]) * COLUMN_TAPS +
                             Index(planes.outputs[0].value) * ROW_TAPS;
        const Index row = split_off(group, planes.outputs[0]) * ROW_TAPS;
        const Index first = group * PLANES, last = Index(planes.outer) - 1;

        Pack<Wide, PACK> sums[PLANES] = {};
#pragma unroll 4
        for (Index a = 0; a < ROW_TAPS; a++)
#pragma unroll 4
            for (Index b = 0; b < COLUMN_TAPS; b++) {
                const Wide weight = weights[row + a] * weights[column + b];
                const Index at = (places[row + a] * width + places[column + b]) * inner + channel;
#pragma unroll
                for (int p = 0; p < PLANES; p++) {
                    typedef Word<sizeof(T) * PACK>::Type Bits;
                    const T* from = x + (minimum<Index>(first + p, last) * plane + at);
                    const Bits loaded = *reinterpret_cast<const Bits*>(from);
                    // An infinity or NaN must not reach outputs in which it has no weight.
                    const auto pack = bit_cast<Pack<T, PACK>>(weight != 0 ? Bits(loaded) : Bits());
#pragma unroll
                    for (int e = 0; e < PACK; e++)
                        sums[p].at[e] += weight * convert<Wide>(pack.at[e]);
                }
            }
#pragma unroll
        for (int p = 0; p < PLANES; p++) {
            Pack<Result, PACK> y;
#pragma unroll
            for (int e = 0; e < PACK; e++) y.at[e] = convert<Result>(sums[p].at[e]);
            if (first + p > last) break;
            store_pack(out + (i * PACK + (first + p - group) * out_plane), y);
        }
    }
}
