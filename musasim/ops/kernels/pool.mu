// Pools [batch, three spatial axes, inner]: `inner` is the channels if they come last, or else 1.
// TAPS_0 to TAPS_2 are the window's extents, as numbers where unrolling pays.

typedef Pack<T, PACK> Values;
typedef Word<sizeof(T) * PACK>::Type Bits;

extern "C" __global__ void pool(T* out, i64* indices, const T* x, const Window window) {
    FOR_EACH(i, window.count / PACK) {
        Index batch = i * PACK, start[3], extent[3], dilation[3];
        const Index channel = split_off(batch, window.inner), inner = Index(window.inner.value);
#pragma unroll
        for (int axis = 2; axis >= 0; axis--) {
            const Index output = split_off(batch, window.outputs[axis]);
            start[axis] = output * Index(window.strides[axis]) - Index(window.starts[axis]);
            extent[axis] = Index(window.extents[axis]);
            dilation[axis] = Index(window.dilations[axis]);
        }
        const Index image = batch * extent[0] * extent[1] * extent[2];
        const auto is_inside = [&](int axis, Index at) { return at >= 0 && at < extent[axis]; };
        const auto is_counted = [&](int axis, Index at) {
            return at >= Index(window.count_from[axis]) && at < Index(window.count_to[axis]);
        };

        Pack<Wide, PACK> result;
#pragma unroll
        for (Wide& value : result.at) value = AVERAGE ? Wide(0) : Limits<Wide>::lowest();
        Values y = converted<T>(result);
        const Bits neutral = bit_cast<Bits>(y);
        Index counted = 0, best = -1;
#pragma unroll
        for (Index a = 0; a < TAPS_0; a++)
#pragma unroll
            for (Index b = 0; b < TAPS_1; b++)
#pragma unroll
                for (Index c = 0; c < TAPS_2; c++) {
                    const Index d = start[0] + a * dilation[0], h = start[1] + b * dilation[1];
                    const Index w = start[2] + c * dilation[2];
                    counted += is_counted(0, d) && is_counted(1, h) && is_counted(2, w);
                    const bool inside = is_inside(0, d) && is_inside(1, h) && is_inside(2, w);
                    const Index at = image + (inside ? (d * extent[1] + h) * extent[2] + w : 0);
                    // A tap outside reads some other element, so that no load waits on a branch.
                    const Bits loaded = bit_cast<Bits>(load_pack<PACK>(x + (at * inner + channel)));
                    const auto pack = bit_cast<Values>(inside ? Bits(loaded) : Bits(neutral));
#pragma unroll
                    for (int e = 0; e < PACK; e++) {
                        const Wide value = widen(pack.at[e]), old = result.at[e];
                        result.at[e] = AVERAGE ? Wide(old + value) : maximum(old, value);
                        // The first maximum wins, or the first NaN.
                        if (INDICES && inside && (best < 0 || (old == old && !(value <= old)))) {
                            const Index by_columns = image + (w * extent[1] + h) * extent[0] + d;
                            best = window.column_major ? by_columns : at;
                        }
                    }
                }

        const Wide share = AVERAGE ? Wide(1) / Wide(counted) : Wide(1);
#pragma unroll
        for (int e = 0; e < PACK; e++)
            y.at[e] = convert<T>(AVERAGE ? Wide(result.at[e] * share) : result.at[e]);
        store_pack(out + i * PACK, y);
        if (INDICES) indices[i] = best;
    }
}
