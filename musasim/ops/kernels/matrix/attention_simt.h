// Attention's two products without tensor cores. The whole block is one team.
// Its workspace holds the queries, and after them the weights.

struct Gemms {
    static constexpr int TEAM_ROWS = QUERIES, KEY_STEP = KEYS, WEIGHT_PITCH = KEYS + PAD;
    static constexpr int first_row = 0, first_key = 0;
    T* const queries;
    Pack<f32, RUN> dots[SCORE_RUNS];
    Pack<f32, OUT_RUN> mixed[OUT_RUNS] = {};

    DEVICE Gemms(T* workspace) : queries(workspace) {}

    DEVICE int own_row(int = 0) const { return threadIdx.x / LANES; }
    DEVICE T* own_weights() const {
        return queries + QUERIES * HEAD_PITCH + own_row() * WEIGHT_PITCH;
    }

    DEVICE void make_scores(const Stage& stage, int) {
        UNROLL for (auto& run : dots) run = repeated<f32, RUN>(0);
#pragma unroll 2
        for (int k = 0; k < HEAD; k += 4) {
            const Pack<T, 4> query = load_pack<4>(queries + own_row() * HEAD_PITCH + k);
            UNROLL for (int i = 0; i < SCORE_RUNS * RUN; ++i) {
                const int line = own_column<RUN>(i / RUN) + i % RUN;
                const Pack<T, 4> key = load_pack<4>(stage.keys + line * HEAD_PITCH + k);
                UNROLL for (int j = 0; j < 4; ++j) dots[i / RUN].at[i % RUN] +=
                    widen(query.at[j]) * widen(key.at[j]);
            }
        }
    }

    DEVICE Pack<f32, RUN> scores(int, int run) const { return dots[run]; }

    DEVICE void rescale(const f32* factors) {
        UNROLL for (int i = 0; i < OUT_RUNS * OUT_RUN; ++i) mixed[i / OUT_RUN].at[i % OUT_RUN] *=
            *factors;
    }

    DEVICE void set_weights(int, int run, const Pack<f32, RUN>& weights) {
        store_pack(own_weights() + own_column<RUN>(run), converted<T>(weights));
    }

    DEVICE void mix_values(const Stage& stage, int) {
        __syncthreads();
#pragma unroll 4
        for (int key = 0; key < KEYS; ++key) {
            const f32 weight = widen(own_weights()[key]);
            UNROLL for (int run = 0; run < OUT_RUNS; ++run) {
                const auto values =
                    load_pack<OUT_RUN>(stage.values + key * VALUE_PITCH + own_column<OUT_RUN>(run));
                UNROLL for (int i = 0; i < OUT_RUN; ++i) mixed[run].at[i] +=
                    weight * widen(values.at[i]);
            }
        }
    }

    DEVICE void finish() {}
    DEVICE int out_column(int run) const { return own_column<OUT_RUN>(run); }
    DEVICE Pack<f32, OUT_RUN> outputs(int, int run) const { return mixed[run]; }
};
