// softmax(epilogue((q + q_bias) k^T)) v + v_bias, with the scores never leaving the multiprocessor.
// A block takes QUERIES rows and goes through the keys KEYS at a time, keeping each row's largest
// score and total weight so far. With ASYNC_COPIES, the next keys and values arrive meanwhile.
// `Gemms` does the two products. A team of threads works together on TEAM_ROWS of the rows.
#include "matrix/epilogue.h"
#include "matrix/attention_tiles.h"
#if IN_REGISTERS
#include "matrix/attention_registers.h"
#elif TENSOR_CORES
#include "matrix/attention_fragments.h"
#else
#include "matrix/attention_simt.h"
#endif

// A score's weight, from how far it lies above the largest.
DEVICE f32 weight_of(f32 x) {
    return sizeof(T) == 2 ? quick_exp2(x * (SCALE * LOG2_E)) : expf(x * SCALE);
}

// Bit i of BY_KEY says that mask i is the same for every query, so a thread's rows share its loads.
#define MASK_ROW(i) rows[BY_KEY >> i & 1 ? 0 : r]
#define MASK_LOAD(i, Of, ACCESS) \
    masks.run##i = load_run<RUN, ACCESS>(operand##i, walks.operand##i, MASK_ROW(i), column);
// For masks whose rows are not whole, aligned runs. Columns past `last` repeat it.
#define MASK_LOAD_SINGLY(i, Of, ACCESS)                                                      \
    UNROLL for (int lane = 0; lane < RUN; ++lane) masks.run##i.at[lane] = load_run<1, ACCESS>( \
        operand##i, walks.operand##i, MASK_ROW(i), lesser(column + lane, last)).at[0];

DEVICE Operands load_masks(const Index* rows, int r, Index column, EPILOGUE_PARAMETERS) {
    Operands masks;
    OPERANDS(MASK_LOAD)
    return masks;
}

DEVICE Operands load_masks_singly(const Index* rows, int r, Index column, Index last,
                                  EPILOGUE_PARAMETERS) {
    Operands masks;
    OPERANDS(MASK_LOAD_SINGLY)
    return masks;
}

// The keys that the block's rows see: of all `keys`, the last `window` up to `lead` after the row.
struct Band {
    Index keys, lead, window;
    DEVICE Index start(int row) const { return WINDOWED ? row + lead + 1 - window : 0; }
    DEVICE Index end(int row) const { return lesser(row + lead + 1, keys); }
};

struct Softmax {
    f32 largest[ROWS], total[ROWS] = {};

    DEVICE Softmax() { UNROLL for (f32& x : largest) x = Limits<f32>::lowest(); }

    // A row may be masked whole so far, and yet have a score to come.
    DEVICE f32 base(int r) const { return largest[r] == Limits<f32>::lowest() ? 0 : largest[r]; }

    // Returns the factor that the row's sums so far are due.
    DEVICE f32 raise(int r, f32 score) {
        const f32 before = largest[r];
        largest[r] = fmaxf(before, score);
        const f32 factor = weight_of(before - base(r));
        total[r] *= factor;
        return factor;
    }

    // Takes in the team's keys from `key` on. Without RAGGED, every row sees them all, and masks
    // come in runs.
    template <bool RAGGED>
    DEVICE void advance(Gemms& gemms, const Stage& stage, const Band& band, const Index* rows,
                        Index key, bool masks_in_runs, EPILOGUE_PARAMETERS) {
        const Index team_end = band.end(gemms.first_row + Gemms::TEAM_ROWS - 1);
        const int keys = RAGGED ? lesser(team_end - key, SLICE_KEYS) : SLICE_KEYS;
        const int reach = (keys + Gemms::KEY_STEP - 1) / Gemms::KEY_STEP * Gemms::KEY_STEP;
        gemms.make_scores(stage, reach);

        Pack<f32, RUN> scores[ROWS][SCORE_RUNS];
        if (!RAGGED || masks_in_runs) {
            UNROLL for (int i = 0; i < ROWS * SCORE_RUNS; ++i) {
                const int r = i % ROWS, run = i / ROWS, own = own_column<RUN>(run);
                const Index column = key + (RAGGED ? lesser(own, (keys - 1) / RUN * RUN) : own);
                scores[r][run] = apply_epilogue(gemms.scores(r, run),
                                                load_masks(rows, r, column, EPILOGUE_ARGUMENTS));
            }
        } else {
            UNROLL for (int i = 0; i < ROWS * SCORE_RUNS; ++i) {
                const int r = i % ROWS, run = i / ROWS;
                const Operands masks = load_masks_singly(rows, r, key + own_column<RUN>(run),
                                                         band.keys - 1, EPILOGUE_ARGUMENTS);
                scores[r][run] = apply_epilogue(gemms.scores(r, run), masks);
            }
        }
        f32 factors[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Index own_key = key + own_column<RUN>(0);
            const Index start = band.start(gemms.own_row(r)) - own_key;
            const Index end = band.end(gemms.own_row(r)) - own_key;
            f32 most = Limits<f32>::lowest();
            UNROLL for (int i = 0; i < SCORE_RUNS * RUN; ++i) {
                f32& score = scores[r][i / RUN].at[i % RUN];
                const int at = i / RUN * LANES * RUN + i % RUN;
                const bool is_hidden = at >= end || (WINDOWED && at < start);
                if (RAGGED && is_hidden) score = Limits<f32>::lowest();
                most = i ? fmaxf(most, score) : score;
            }
            UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
                most = fmaxf(most, __shfl_xor_sync(~0u, most, apart));
            }
            factors[r] = raise(r, most);
        }
        gemms.rescale(factors);
        UNROLL for (int run = 0; run < SCORE_RUNS; ++run) {
            if (run * LANES * RUN >= reach) break;
            UNROLL for (int r = 0; r < ROWS; ++r) {
                Pack<f32, RUN> weights;
                UNROLL for (int i = 0; i < RUN; ++i) {
                    weights.at[i] = weight_of(scores[r][run].at[i] - base(r));
                    total[r] += weights.at[i];
                }
                gemms.set_weights(r, run, weights);
            }
        }
        gemms.mix_values(stage, reach);
    }

#if IN_REGISTERS
    // As `advance` without RAGGED, but quicker: it weighs the scores against the largest of earlier
    // steps. If a weight is then too large, it takes in nothing and returns false.
    DEVICE bool try_advance(Gemms& gemms, const Stage& stage, const Index* rows, Index key,
                            EPILOGUE_PARAMETERS) {
        // A weight must fit in float16, and the rounding of its offset must not show.
        constexpr f32 MAX_WEIGHT = 16384, MAX_OFFSET = 1024;
        gemms.make_scores(stage, SLICE_KEYS);
        f32 sums[ROWS];
        bool fits = true;
        UNROLL for (int i = 0; i < ROWS * SCORE_RUNS; ++i) {
            const int r = i % ROWS, run = i / ROWS;
            const Index column = key + own_column<RUN>(run);
            const Operands masks = load_masks(rows, r, column, EPILOGUE_ARGUMENTS);
            Pack<f32, RUN> weights = apply_epilogue(gemms.scores(r, run), masks);
            const f32 offset = -largest[r] * (SCALE * LOG2_E);
            UNROLL for (int j = 0; j < RUN; ++j) {
                weights.at[j] = quick_exp2(fmaf(weights.at[j], SCALE * LOG2_E, offset));
                sums[r] = run || j ? sums[r] + weights.at[j] : weights.at[j];
            }
            gemms.set_weights(r, run, weights);
            if (run == SCORE_RUNS - 1) fits &= sums[r] < MAX_WEIGHT && fabsf(offset) < MAX_OFFSET;
        }
        if (!__all_sync(~0u, fits)) return false;
        UNROLL for (int r = 0; r < ROWS; ++r) total[r] += sums[r];
        gemms.mix_values(stage, SLICE_KEYS);
        return true;
    }
#endif

#if SLICES > 1
    // The first slice's threads take in the sums of their likes in the others.
    DEVICE void join_slices(Gemms& gemms, f32* shared) {
        constexpr int APART = Gemms::SLICE_THREADS, SUMS = VALUE / LANES;
        const auto place = [&](int slice, int r) {
            return shared + (((slice - 1) * ROWS + r) * (SUMS + 2) * APART + threadIdx.x % APART);
        };
        __syncthreads();
        UNROLL for (int r = 0; r < ROWS && gemms.first_key; ++r) {
            f32* const to = place(threadIdx.x / APART, r);
            UNROLL for (int i = 0; i < SUMS; ++i) to[i * APART] = gemms.mixed[r][i];
            to[SUMS * APART] = largest[r], to[(SUMS + 1) * APART] = total[r];
        }
        __syncthreads();
        if (gemms.first_key) return;
        UNROLL for (int i = 0; i < (SLICES - 1) * ROWS; ++i) {
            const int r = i % ROWS;
            const f32* const from = place(1 + i / ROWS, r);
            const f32 factor = raise(r, from[SUMS * APART]);
            const f32 weight = weight_of(from[SUMS * APART] - base(r));
            total[r] += weight * from[(SUMS + 1) * APART];
            UNROLL for (int j = 0; j < SUMS; ++j) {
                gemms.mixed[r][j] = gemms.mixed[r][j] * factor + weight * from[j * APART];
            }
        }
    }
#endif
};

// With PLACED, the first query stands at *place among the keys, and later keys are not read.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fused_attention(const Problem problem, const T* __restrict__ q, const T* __restrict__ k,
                    const T* __restrict__ v, const f32* __restrict__ q_bias,
                    const f32* __restrict__ v_bias, const i64* __restrict__ place,
                    EPILOGUE_PARAMETERS) {
    extern __shared__ __align__(128) u8 shared[];
    T* const workspace = reinterpret_cast<T*>(shared);
    Stage* const stages = reinterpret_cast<Stage*>(shared + WORKSPACE_BYTES);
    // The last causal tiles see the most keys, so they start first.
    Index batch = blockIdx.x, tile = blockIdx.x;
    if (problem.lead < problem.keys) {
        batch = split_off(tile, problem.batches);
        tile = problem.tiles.value - 1 - tile;
    } else {
        tile = split_off(batch, problem.tiles);
    }
    const Index first = tile * QUERIES, first_row = batch * problem.queries + first;
    const Index queries = lesser(problem.queries - first, QUERIES);
    const Index lead = PLACED ? minimum<i64>(*place, problem.keys) : problem.lead;
    const Band band = {problem.keys, first + lead, problem.window};
    const Index start = maximum<Index>(band.start(0), 0) / KEYS * KEYS, end = band.end(queries - 1);

    const Rows<HEAD, K_RUN, K_ACCESS> keys = {k + row_offset(problem.k, batch * problem.keys),
                                              problem.k_step, column_stride(problem.k),
                                              problem.head};
    const Rows<VALUE, V_RUN, V_ACCESS> values = {v + row_offset(problem.v, batch * problem.keys),
                                                 problem.v_step, column_stride(problem.v),
                                                 problem.value};
    const auto fetch = [&](Stage& stage, Index key) {
        keys.fetch(stage.keys, key, end);
        values.fetch(stage.values, key, end);
        end_copy_group();
    };
    if (ASYNC_COPIES) fetch(stages[0], start);

    // Lines past the last query repeat it, so that no load waits behind a branch.
    typedef Share<QUERIES, HEAD, Q_RUN> Queries;
    const Index q_first = row_offset(problem.q, first_row), q_column = Queries::column();
    const bool in_head = (WHOLE_HEADS && HEAD == Queries::SPAN) || q_column < problem.head;
    const auto shift = load_run_if<Q_RUN, PACKED>(
        BIASES && in_head, q_bias, row_offset(problem.q_bias, first_row), q_column, 1);
    Queries::load(workspace, [&](Index line) {
        const Index offset = q_first + lesser(line, queries - 1) * problem.q_step;
        auto run =
            load_run_if<Q_RUN, Q_ACCESS>(in_head, q, offset, q_column, column_stride(problem.q));
        UNROLL for (int i = 0; i < Q_RUN * BIASES; ++i) run.at[i] =
            convert<T>(widen(run.at[i]) + shift.at[i]);
        return run;
    });
    if (ASYNC_COPIES && start + KEYS < end) fetch(stages[1], start + KEYS);
    __syncthreads();

    Gemms gemms(workspace);
    Softmax softmax;
    Index rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
        rows[r] = first_row + lesser(gemms.own_row(r), queries - 1);
    }
    const int top = gemms.first_row, bottom = top + Gemms::TEAM_ROWS - 1;
    const bool masks_in_runs = !MASKED || problem.masks_in_runs;
    int turn = 0;
    [[maybe_unused]] bool is_steady = true;
    for (Index step = start; step < end; step += KEYS, turn ^= ASYNC_COPIES) {
        if (step == start && step + KEYS < end) await_copies<1>();
        else await_copies<0>();
        __syncthreads();
        if (!ASYNC_COPIES) {
            fetch(stages[0], step);
            __syncthreads();
        } else if (step != start && step + KEYS < end) {
            fetch(stages[turn ^ 1], step + KEYS);
        }
        const Index key = step + gemms.first_key, next = key + SLICE_KEYS;
        if (top >= queries || key >= band.end(bottom) || next <= band.start(top)) continue;
        const bool is_whole = masks_in_runs && key >= band.start(bottom) && next <= band.end(top);
#if IN_REGISTERS
        // Scores that have leapt once may well do so again, so a second try is not wasted on them.
        if (is_whole && step != start && is_steady) {
            is_steady = softmax.try_advance(gemms, stages[turn], rows, key, EPILOGUE_ARGUMENTS);
            if (is_steady) continue;
        }
#endif
        if (is_whole) {
            softmax.advance<false>(gemms, stages[turn], band, rows, key, true, EPILOGUE_ARGUMENTS);
        } else {
            softmax.advance<true>(gemms, stages[turn], band, rows, key, masks_in_runs,
                                  EPILOGUE_ARGUMENTS);
        }
    }
#if SLICES > 1
    softmax.join_slices(gemms, reinterpret_cast<f32*>(shared));
    if (gemms.first_key) return;
#endif

    Pack<f32, OUT_RUN> biases[OUT_RUNS];
    UNROLL for (int run = 0; run < OUT_RUNS; ++run) {
        const int column = gemms.out_column(run);
        const bool inside = BIASES && (WHOLE_HEADS || column < problem.value);
        const Index offset = row_offset(problem.v_bias, first_row);
        biases[run] = load_run_if<OUT_RUN, PACKED>(inside, v_bias, offset, column, 1);
    }
    gemms.finish();
    UNROLL for (f32& total : softmax.total) {
        UNROLL for (int apart = 1; apart < LANES; apart *= 2) total +=
            __shfl_xor_sync(~0u, total, apart);
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
        if (gemms.own_row(r) >= queries) break;
        const f32 total = softmax.total[r];
        const bool is_zero = NAN_AS_ZERO && !(total > 0);
        const f32 share = sizeof(T) == 2 ? __fdividef(1, total) : 1 / total;
        UNROLL for (int run = 0; run < OUT_RUNS; ++run) {
            const int column = gemms.out_column(run);
            if (!WHOLE_HEADS && column >= problem.value) break;
            Pack<f32, OUT_RUN> sums = gemms.outputs(r, run);
            UNROLL for (int i = 0; i < OUT_RUN; ++i) {
                const f32 mixed = sums.at[i] * share;
                sums.at[i] = is_zero ? 0 : BIASES ? mixed + biases[run].at[i] : mixed;
            }
            store_run<OUT_ACCESS>(out, walks.out, rows[r], column, converted<Out>(sums));
        }
    }
}
