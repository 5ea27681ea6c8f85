// Winograd's last step: the FROM x FROM sums of a patch become its TILE x TILE outputs.
#include "matrix/epilogue.h"
#include "matrix/winograd.h"

// The transforms subtract an infinity from itself, and may overflow where the convolution does not.
// Either leaves an output that is not finite, which is then summed again by the definition.
DEVICE f32 direct_sum(const Problem& problem, const T* images, const T* filters, Index image,
                      Index top, Index left, Index column) {
    const auto& from = problem.direct;
    f32 total = 0;
#pragma unroll 1
    for (int tap = 0; tap < 9; ++tap) {
        const Index y = top + tap / 3 * Index(problem.dilation.value) - from.top;
        const Index x = left + tap % 3 * Index(problem.dilation.value) - from.left;
        const bool inside = y >= 0 && y < from.height && x >= 0 && x < from.width;
        const Index row = inside ? (image * from.height + y) * from.width + x : 0;
        const Index pixel = row_offset(from.images, row);
        const Index filter = row_offset(from.filters, column * 9 + tap);
#pragma unroll 1
        for (Index c = 0; c < from.channels; ++c) {
            const f32 value = inside ? widen(images[pixel + c * column_stride(from.images)]) : 0.0f;
            total += value * widen(filters[filter + c * column_stride(from.filters)]);
        }
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    winograd_outputs(const Problem problem, const T* __restrict__ sums,
                     const T* __restrict__ images, const T* __restrict__ filters,
                     EPILOGUE_PARAMETERS) {
    FOR_EACH(number, problem.patches.value * problem.runs.value) {
        const Patch patch(problem, number, OUT_ACCESS == PACKED);
        Pack<f32, RUN> totals[TILE * TILE];
        transform(totals, [&](int y, int x) {
            const T* const plane = sums + (y * FROM + x) * problem.plane;
            return load_run<RUN, OUT_ACCESS>(plane, problem.sums, patch.number, patch.channel);
        });
        const auto row_of = [&](int i) {
            const Index y = lesser(patch.y(i / TILE), problem.height - 1);
            const Index x = lesser(patch.x(i % TILE), problem.width - 1);
            return (patch.image * problem.height + y) * problem.width + x;
        };
        Operands operands[TILE * TILE];
        UNROLL for (int i = 0; i < TILE * TILE; ++i) {
            operands[i] = load_operands(row_of(i), patch.channel, EPILOGUE_ARGUMENTS);
        }
        u32 spoilt = 0;
        UNROLL for (int i = 0; i < TILE * TILE; ++i) {
            if (patch.y(i / TILE) >= problem.height) continue;
            if (patch.x(i % TILE) >= problem.width) continue;
            FINISH_RUN(totals[i], operands[i], row_of(i), patch.channel);
            UNROLL for (const f32 total : totals[i].at) {
                spoilt |= u32(!(fabsf(total) < Limits<f32>::highest())) << i;
            }
        }
#pragma unroll 1
        for (int i = 0; spoilt >> i; ++i) {
            if (!(spoilt >> i & 1)) continue;
            Pack<f32, RUN> total;
            UNROLL for (int lane = 0; lane < RUN; ++lane) {
                total.at[lane] =
                    direct_sum(problem, images, filters, patch.image, patch.y(i / TILE),
                               patch.x(i % TILE), patch.channel + lane);
            }
            const Operands again = load_operands(row_of(i), patch.channel, EPILOGUE_ARGUMENTS);
            FINISH_RUN(total, again, row_of(i), patch.channel);
        }
    }
}
