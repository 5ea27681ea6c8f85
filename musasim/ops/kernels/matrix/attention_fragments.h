// Attention's two products on tensor cores, where the vendor does not say which sums a thread
// holds. A warp is a team. The block's workspace first holds the queries. Then each warp's rows of
// it take turns at holding the warp's scores, its weights and its outputs.
#include "matrix/fragments.h"

typedef Fragment<wmma::accumulator, f32> Sums;
typedef Fragment<wmma::matrix_a, T, wmma::row_major> Left;
template <class Order> using Right = Fragment<wmma::matrix_b, T, Order>;

struct Gemms {
    static constexpr int TEAM_ROWS = FRAGMENT_M, KEY_STEP = FRAGMENT_N, WEIGHT_PITCH = KEYS + PAD;
    static constexpr int first_key = 0;
    const int first_row = threadIdx.x / WARP_SIZE * FRAGMENT_M;
    f32* const sums;
    Left queries[HEAD / FRAGMENT_K];
    Sums mixed[VALUE / FRAGMENT_N];

    DEVICE Gemms(T* workspace) : sums(reinterpret_cast<f32*>(workspace) + first_row * SUMS_PITCH) {
        UNROLL for (int k = 0; k < HEAD; k += FRAGMENT_K) {
            const T* from = workspace + first_row * HEAD_PITCH + k;
            load_operand(queries[k / FRAGMENT_K], from, HEAD_PITCH);
        }
        UNROLL for (auto& fragment : mixed) wmma::fill_fragment(fragment, 0.0f);
    }

    DEVICE int own_row(int = 0) const { return threadIdx.x / LANES; }
    DEVICE f32* own_sums() const { return sums + own_row() % FRAGMENT_M * SUMS_PITCH; }
    DEVICE T* weights() const { return reinterpret_cast<T*>(sums); }

    DEVICE void make_scores(const Stage& stage, int reach) {
        __syncwarp();
        UNROLL for (int key = 0; key < KEYS; key += FRAGMENT_N) {
            if (key >= reach) break;
            Sums scores;
            wmma::fill_fragment(scores, 0.0f);
            UNROLL for (int k = 0; k < HEAD; k += FRAGMENT_K) {
                Right<wmma::col_major> keys;
                load_operand(keys, stage.keys + key * HEAD_PITCH + k, HEAD_PITCH);
                wmma::mma_sync(scores, queries[k / FRAGMENT_K], keys, scores);
            }
            wmma::store_matrix_sync(sums + key, scores, SUMS_PITCH, wmma::mem_row_major);
        }
        __syncwarp();
    }

    DEVICE Pack<f32, RUN> scores(int, int run) const {
        return load_pack<RUN>(own_sums() + own_column<RUN>(run));
    }

    // The factors come as a fragment too, which puts each in the thread that holds its sums.
    DEVICE void rescale(const f32* factor) {
        __syncwarp();
        UNROLL for (int run = 0; run < FRAGMENT_N / LANES / 4; ++run) {
            store_pack(own_sums() + own_column<4>(run), repeated<f32, 4>(*factor));
        }
        __syncwarp();
        Sums factors;
        wmma::load_matrix_sync(factors, sums, SUMS_PITCH, wmma::mem_row_major);
        UNROLL for (auto& fragment : mixed) {
            UNROLL for (int i = 0; i < Sums::num_elements; ++i) fragment.x[i] *= factors.x[i];
        }
    }

    DEVICE void set_weights(int, int run, const Pack<f32, RUN>& values) {
        if (run == 0) __syncwarp();
        T* const row = weights() + own_row() % FRAGMENT_M * WEIGHT_PITCH;
        store_pack(row + own_column<RUN>(run), converted<T>(values));
    }

    DEVICE void mix_values(const Stage& stage, int reach) {
        __syncwarp();
        UNROLL for (int key = 0; key < KEYS; key += FRAGMENT_K) {
            if (key >= reach) break;
            Left left;
            load_operand(left, weights() + key, WEIGHT_PITCH);
            UNROLL for (int j = 0; j < VALUE / FRAGMENT_N; ++j) {
                Right<wmma::row_major> values;
                load_operand(values, stage.values + key * VALUE_PITCH + j * FRAGMENT_N,
                             VALUE_PITCH);
                wmma::mma_sync(mixed[j], left, values, mixed[j]);
            }
        }
    }

    DEVICE void finish() {
        __syncwarp();
        UNROLL for (int j = 0; j < VALUE / FRAGMENT_N; ++j) {
            wmma::store_matrix_sync(sums + j * FRAGMENT_N, mixed[j], SUMS_PITCH,
                                    wmma::mem_row_major);
        }
        __syncwarp();
    }

    DEVICE int out_column(int run) const { return own_column<OUT_RUN>(run); }
    DEVICE Pack<f32, OUT_RUN> outputs(int, int run) const {
        return load_pack<OUT_RUN>(own_sums() + own_column<OUT_RUN>(run));
    }
};
