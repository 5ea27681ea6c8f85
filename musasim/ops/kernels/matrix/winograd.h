// Winograd's transforms, which are all MATRIX x square x MATRIX^T, for RUN channels at once.
#include "matrix/walk.h"

// The first place of a patch along one axis. Dilated patches interleave.
DEVICE Index start_of(Index patch, const Divisor& dilation) {
    const Index phase = split_off(patch, dilation);
    return patch * TILE * Index(dilation.value) + phase;
}

// Where a thread works. The channels are its fastest digit if they are so in memory.
struct Patch {
    Index number, channel, image, top, left, dilation;

    DEVICE Patch(const Problem& problem, Index thread, bool channels_innermost) {
        const Index first = split_off(thread, channels_innermost ? problem.runs : problem.patches);
        image = number = channels_innermost ? thread : first;
        channel = (channels_innermost ? first : thread) * RUN;
        left = start_of(split_off(image, problem.across), problem.dilation);
        top = start_of(split_off(image, problem.down), problem.dilation);
        dilation = problem.dilation.value;
    }
    DEVICE Index y(int down) const { return top + down * dilation; }
    DEVICE Index x(int across) const { return left + across * dilation; }
};

// From FROM x FROM runs, which `load(y, x)` gives, to TO x TO.
template <class Load> DEVICE void transform(Pack<f32, RUN> (&results)[TO * TO], Load load) {
    constexpr f32 matrix[TO][FROM] = MATRIX;
    decltype(load(0, 0)) square[FROM * FROM];
    UNROLL for (int i = 0; i < FROM * FROM; ++i) square[i] = load(i / FROM, i % FROM);
    UNROLL for (int lane = 0; lane < RUN; ++lane) {
        UNROLL for (int j = 0; j < TO; ++j) {
            f32 column[FROM] = {};
            UNROLL for (int i = 0; i < FROM * FROM; ++i) {
                const f32 factor = matrix[j][i % FROM];
                if (factor != 0) column[i / FROM] += factor * widen(square[i].at[lane]);
            }
            UNROLL for (int i = 0; i < TO; ++i) {
                f32 total = 0;
                UNROLL for (int y = 0; y < FROM; ++y) {
                    if (matrix[i][y] != 0) total += matrix[i][y] * column[y];
                }
                results[i * TO + j].at[lane] = total;
            }
        }
    }
}
