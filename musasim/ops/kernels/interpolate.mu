// Along the middle axis of [outer, length, inner], each output is a weighted sum of `taps` inputs.

extern "C" __global__ void interpolate(Result* out, const T* x, const Index* places,
                                       const Wide* weights, const Axis axis) {
    FOR_EACH(i, axis.count) {
        Index outer = i;
        const Index inner = split_off(outer, axis.inner);
        const Index first = split_off(outer, axis.outputs) * Index(axis.taps);
        const Index stride = Index(axis.inner.value);
        const T* line = x + outer * Index(axis.length) * stride + inner;
        Wide sum = 0;
        for (Index tap = first; tap < first + Index(axis.taps); tap++) {
            const Wide value = convert<Wide>(line[places[tap] * stride]);
            // An infinity or NaN must not reach outputs in which it has no weight.
            if (weights[tap] != 0) sum += weights[tap] * value;
        }
        out[i] = convert<Result>(sum);
    }
}
