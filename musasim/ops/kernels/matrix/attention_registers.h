// Attention's two products on tensor cores whose layouts are known, so that scores and weights stay
// in registers. A warp is a team, and takes one of SLICES slices of each stage's keys.
// The stage's lines are interleaved, which makes a thread's four scores in 16 a run.
#include "matrix/mma.h"

struct Gemms {
    static constexpr int TEAM_ROWS = 8 * ROWS, KEY_STEP = 16, SLICE_THREADS = THREADS / SLICES;
    // Larger queries would take too many registers, and are loaded again at each step.
    static constexpr bool HOLDS_QUERIES = ROWS * HEAD <= 256;
    // The shuffle shows the compiler that a warp's branches do not diverge.
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const int first_row = warp % (QUERIES / TEAM_ROWS) * TEAM_ROWS;
    const int first_key = SLICES > 1 ? warp / (QUERIES / TEAM_ROWS) * SLICE_KEYS : 0;
    const T* const own_queries;
    Blocks queries[ROWS / 2][HEAD / 16], weights[ROWS / 2][SCORE_RUNS];
    Pack<f32, RUN> dots[ROWS][SCORE_RUNS];
    f32 mixed[ROWS][VALUE / 4] = {};

    DEVICE Gemms(T* workspace)
        : own_queries(workspace + ((first_row + lane % 16) * HEAD_PITCH + lane / 16 * 8)) {
        UNROLL for (int k = 0; k < HEAD * HOLDS_QUERIES; k += 16) load_queries(k);
    }

    DEVICE void load_queries(int k) {
        UNROLL for (int r = 0; r < ROWS; r += 2) {
            queries[r / 2][k / 16] = load_blocks<false>(own_queries + (8 * r * HEAD_PITCH + k));
        }
    }

    DEVICE int own_row(int r) const { return first_row + 8 * r + lane / 4; }

    DEVICE void make_scores(const Stage& stage, int reach) {
        const int line = first_key + lane / 16 * 8 + lane % 8;
        const T* const own = stage.keys + (line * HEAD_PITCH + (lane & 8));
        UNROLL for (int run = 0; run < SCORE_RUNS; ++run) {
            UNROLL for (auto& row : dots) row[run] = repeated<f32, RUN>(0);
        }
        const auto multiply = [&](int run, int k) {
            const Blocks keys = load_blocks<false>(own + (16 * run * HEAD_PITCH + k));
            UNROLL for (int i = 0; i < 2 * ROWS; i += 2) {
                const int r = i / 4 * 2, half = i % 4;
                multiply_add(dots[r][run].at + half, dots[r + 1][run].at + half,
                             queries[r / 2][k / 16], keys.at + half);
            }
        };
        UNROLL for (int run = 0; run < SCORE_RUNS && HOLDS_QUERIES; ++run) {
            if (16 * run >= reach) break;
            UNROLL for (int k = 0; k < HEAD; k += 16) multiply(run, k);
        }
        UNROLL for (int k = 0; k < HEAD && !HOLDS_QUERIES; k += 16) {
            load_queries(k);
            UNROLL for (int run = 0; run < SCORE_RUNS; ++run) multiply(run, k);
        }
    }

    DEVICE Pack<f32, RUN> scores(int r, int run) const { return dots[r][run]; }

    DEVICE void rescale(const f32* factors) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
            UNROLL for (f32& sum : mixed[r]) sum *= factors[r];
        }
    }

    DEVICE void set_weights(int r, int run, const Pack<f32, RUN>& values) {
        UNROLL for (int half = 0; half < RUN; half += 2) {
            weights[r / 2][run].at[half + r % 2] = rounded_pair(values.at + half);
        }
    }

    DEVICE void mix_values(const Stage& stage, int reach) {
        const T* const own = stage.values + ((first_key + lane % 16) * VALUE_PITCH + lane / 16 * 8);
        UNROLL for (int run = 0; run < SCORE_RUNS; ++run) {
            if (16 * run >= reach) break;
            UNROLL for (int j = 0; j < VALUE; j += 16) {
                const Blocks values = load_blocks<true>(own + (16 * run * VALUE_PITCH + j));
                UNROLL for (int i = 0; i < 2 * ROWS; i += 2) {
                    const int r = i / 4 * 2, half = i % 4;
                    multiply_add(mixed[r] + j / 4 + half, mixed[r + 1] + j / 4 + half,
                                 weights[r / 2][run], values.at + half);
                }
            }
        }
    }

    // Neighbours trade pairs for runs of four, so that a row's stores fill whole sectors.
    DEVICE void finish() {
        UNROLL for (auto& row : mixed) {
            UNROLL for (int i = 0; i < VALUE / 8 * (OUT_RUN == 4); ++i) {
                f32 &left = row[i / 2 * 4 + i % 2], &right = row[i / 2 * 4 + i % 2 + 2];
                const f32 taken = __shfl_xor_sync(~0u, lane % 2 ? left : right, 1);
                left = lane % 2 ? taken : left, right = lane % 2 ? right : taken;
            }
        }
    }

    DEVICE int out_column(int run) const {
        if (OUT_RUN == 4) return 16 * run + lane % 2 * 8 + (lane & 2) * 2;
        return run * OUT_RUN / 2 * 8 + lane % 4 * 2 + run * OUT_RUN % 2;
    }
    DEVICE Pack<f32, OUT_RUN> outputs(int r, int run) const {
        Pack<f32, OUT_RUN> sums;
        UNROLL for (int i = 0; i < OUT_RUN; ++i) sums.at[i] = mixed[r][run * OUT_RUN + i];
        return sums;
    }
};
