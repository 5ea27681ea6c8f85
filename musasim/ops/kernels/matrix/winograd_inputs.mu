// Winograd's first step: each patch of an image, or each 3x3 filter, becomes TO x TO values, whose
// products by place replace the convolution's.
#include "matrix/winograd.h"

extern "C" __global__ void __launch_bounds__(THREADS)
    winograd_inputs(const Problem problem, const T* __restrict__ source,
                    T* __restrict__ transformed) {
    FOR_EACH(number, problem.patches.value * problem.runs.value) {
        const Patch patch(problem, number, ACCESS == PACKED);
        Pack<f32, RUN> places[TO * TO];
        transform(places, [&](int down, int across) {
            const Index y = patch.y(down) - problem.top, x = patch.x(across) - problem.left;
            const bool inside = y >= 0 && y < problem.height && x >= 0 && x < problem.width;
            const Index row = inside ? (patch.image * problem.height + y) * problem.width + x : 0;
            return load_run_if<RUN, ACCESS>(inside, source, row_offset(problem.source, row),
                                            patch.channel, column_stride(problem.source));
        });
        UNROLL for (int i = 0; i < TO * TO; ++i) {
            const Pack<T, RUN> run = converted<T>(places[i]);
            store_run<ACCESS>(transformed + i * problem.plane, problem.transformed, patch.number,
                              patch.channel, run);
        }
    }
}
