// Winograd's F(2x2, 3x3), first step: each 4x4 patch of an image, or each 3x3 filter, becomes 16
// values, of which the products by place replace the convolution's 36.
#include "matrix/walk.h"

constexpr int SIDE = FILTERS ? 3 : 4;

// Along one axis. An image's values are halved, so that their sums cannot overflow float16.
DEVICE void transform(f32& a, f32& b, f32& c, f32& d) {
    const f32 first = FILTERS ? a : (a - c) / 2;
    const f32 second = FILTERS ? (a + b + c) / 2 : (b + c) / 2;
    const f32 third = FILTERS ? (a - b + c) / 2 : (c - b) / 2;
    d = FILTERS ? c : (b - d) / 2;
    a = first, b = second, c = third;
}

extern "C" __global__ void winograd_inputs(const Problem problem, const T* __restrict__ source,
                                           T* __restrict__ transformed) {
    FOR_EACH(number, problem.patches.value * problem.runs.value) {
        Index rest = number;
        const Index first = split_off(rest, ACCESS == PACKED ? problem.runs : problem.patches);
        const Index patch = ACCESS == PACKED ? rest : first;
        const Index channel = (ACCESS == PACKED ? first : rest) * RUN;
        Index image = patch;
        const Index left = split_off(image, problem.across) * 2 - problem.left;
        const Index top = split_off(image, problem.down) * 2 - problem.top;

        f32 values[RUN][4][4] = {};
        UNROLL for (int i = 0; i < SIDE * SIDE; ++i) {
            const Index y = top + i / SIDE, x = left + i % SIDE;
            const bool inside = y >= 0 && y < problem.height && x >= 0 && x < problem.width;
            const Index row = inside ? (image * problem.height + y) * problem.width + x : 0;
            const auto run =
                load_run_if<RUN, ACCESS>(inside, source, row_offset(problem.source, row), channel,
                                         column_stride(problem.source));
            UNROLL for (int lane = 0; lane < RUN; ++lane) values[lane][i / SIDE][i % SIDE] =
                widen(run.at[lane]);
        }
        UNROLL for (auto& v : values) {
            UNROLL for (int y = 0; y < 4; ++y) transform(v[y][0], v[y][1], v[y][2], v[y][3]);
            UNROLL for (int x = 0; x < 4; ++x) transform(v[0][x], v[1][x], v[2][x], v[3][x]);
        }
        UNROLL for (int i = 0; i < 16; ++i) {
            Pack<T, RUN> run;
            UNROLL for (int lane = 0; lane < RUN; ++lane) run.at[lane] =
                convert<T>(values[lane][i / 4][i % 4]);
            store_run<ACCESS>(transformed + i * problem.plane, problem.transformed, patch, channel,
                              run);
        }
    }
}
