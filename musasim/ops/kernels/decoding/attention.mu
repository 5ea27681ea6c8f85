// Attention of one new token over the cached keys and its own, which it also writes to the cache.
// A block takes one query head. LANES threads share a key, RUN values each, and keep a running
// softmax of the keys that fall to them. A long cache is split along the grid's last axis, and the
// block that ends last joins the parts.
#include "decoding/heads.h"

constexpr int TEAMS = THREADS / TEAM, KEYS = THREADS / LANES, ROUND = KEYS * LOADS;
// Up to here, the rounds take less time than joining their parts would.
constexpr int MAX_UNSPLIT_ROUNDS = 2;
typedef Pack<T, RUN> Run;

// Some keys' share of a softmax: their weights are 2^(score - largest), and `total` is their sum.
template <int COUNT> struct Partial {
    f32 largest = Limits<f32>::lowest(), total = 0, sums[COUNT] = {};

    DEVICE f32 weight(f32 score) const {
        return quick_exp2(score - (largest == Limits<f32>::lowest() ? 0 : largest));
    }
    DEVICE void raise_to(f32 higher) {
        const f32 before = largest;
        largest = higher;
        const f32 factor = weight(before);
        total *= factor;
        UNROLL for (f32& sum : sums) sum *= factor;
    }
};

// Joins value i of stored partials, each SIZE sums followed by `largest` and `total`.
template <class Floats> DEVICE Partial<1> joined(Floats* parts, int count, int i) {
    constexpr int AT_ONCE = TEAMS;
    Partial<1> whole;
    for (int first = 0; first < count; first += AT_ONCE) {
        f32 sums[AT_ONCE], largests[AT_ONCE], totals[AT_ONCE], largest = whole.largest;
        UNROLL for (int j = 0; j < AT_ONCE; ++j) {
            Floats* const stored = parts + minimum(first + j, count - 1) * (SIZE + 2);
            sums[j] = stored[i], largests[j] = stored[SIZE], totals[j] = stored[SIZE + 1];
        }
        UNROLL for (int j = 0; j < AT_ONCE; ++j) largest = fmaxf(largest, largests[j]);
        whole.raise_to(largest);
        UNROLL for (int j = 0; j < AT_ONCE; ++j) {
            const f32 weight = first + j < count ? whole.weight(largests[j]) : 0;
            whole.total += weight * totals[j];
            whole.sums[0] += weight * sums[j];
        }
    }
    return whole;
}

struct Shared {
    alignas(16) f32 query[SIZE];
    alignas(16) T fresh[2][SIZE];
    f32 partials[TEAMS][SIZE + 2];
    bool is_last;
};

// The keys and values that a thread has in flight: its run of every KEYSth.
struct Round {
    const T *keys, *values;
    int cached;
    Run k[LOADS], v[LOADS];

    static DEVICE int column() { return threadIdx.x % LANES * RUN; }
    static DEVICE int key(int first, int load) { return first + load * KEYS + threadIdx.x / LANES; }

    DEVICE void load(int first) {
        UNROLL for (int i = 0; i < LOADS; ++i) {
            k[i] = v[i] = bit_cast<Run>(Pack<u32, sizeof(Run) / 4>{});
            if (key(first, i) >= cached || column() >= SIZE) continue;
            k[i] = load_pack<RUN>(keys + (key(first, i) * SIZE + column()));
            v[i] = load_pack<RUN>(values + (key(first, i) * SIZE + column()));
        }
    }

    DEVICE void take_fresh(const Shared& shared, int first) {
        UNROLL for (int i = 0; i < LOADS; ++i) {
            if (key(first, i) != cached || column() >= SIZE) continue;
            k[i] = load_pack<RUN>(shared.fresh[0] + column());
            v[i] = load_pack<RUN>(shared.fresh[1] + column());
        }
    }

    DEVICE void add_to(Partial<RUN>& partial, const f32* query, int first, int end) const {
        const Pack<f32, RUN> run = load_pack<RUN>(query + minimum(column(), SIZE - RUN));
        f32 scores[LOADS], largest = partial.largest;
        UNROLL for (int i = 0; i < LOADS; ++i) {
            f32 dot = 0;
            UNROLL for (int j = 0; j < RUN; ++j) dot += run.at[j] * widen(k[i].at[j]);
            dot = sum_of_lanes<LANES>(dot);
            scores[i] = key(first, i) < end ? dot : Limits<f32>::lowest();
            largest = fmaxf(largest, scores[i]);
        }
        partial.raise_to(largest);
        UNROLL for (int i = 0; i < LOADS; ++i) {
            const f32 weight = partial.weight(scores[i]);
            partial.total += weight;
            UNROLL for (int j = 0; j < RUN; ++j) partial.sums[j] += weight * widen(v[i].at[j]);
        }
    }
};

// Joins a team's keys, and leaves the result in shared memory.
DEVICE void store_for_team(f32* stored, Partial<RUN> partial) {
    partial.raise_to(max_of_lanes<TEAM, LANES>(partial.largest));
    partial.total = sum_of_lanes<TEAM, LANES>(partial.total);
    UNROLL for (f32& sum : partial.sums) sum = sum_of_lanes<TEAM, LANES>(sum);
    const int lane = threadIdx.x % TEAM;
    if (lane * RUN >= SIZE) return;
    UNROLL for (int j = 0; j < RUN; ++j) stored[lane * RUN + j] = partial.sums[j];
    if (lane) return;
    stored[SIZE] = partial.largest;
    stored[SIZE + 1] = partial.total;
}

// `arrivals` counts the parts that have ended, and is all zeros between launches.
extern "C" __global__ void __launch_bounds__(THREADS)
    cached_attention(NEW_TOKENS, T* keys, T* values, Out* __restrict__ out, f32* parts,
                     u32* arrivals) {
    __shared__ Shared shared;
    const int head = blockIdx.x, split = blockIdx.z;
    const int shared_head = head / GROUP, place = place_of(problem, places, 0), end = place + 1;
    const int start = maximum(end - problem.window, 0), rounds = (end - start + ROUND - 1) / ROUND;
    const int splits = rounds <= MAX_UNSPLIT_ROUNDS ? 1 : minimum<int>(rounds, gridDim.z);
    if (split >= splits) return;

    keys += i64(shared_head) * problem.capacity * SIZE;
    values += i64(shared_head) * problem.capacity * SIZE;
    Round round = {keys, values, place};
    int first = start + split * ROUND;
    round.load(first);

    const Rotation rotation = rotation_of(cosines, sines, 0);
    if (threadIdx.x < TEAM) {
        prepare_head<NORM, ROTARY>(shared.query, head_of(q, problem.q, 0, head), q_gain,
                                   problem.epsilon, rotation, problem.scale * LOG2_E);
    } else if (threadIdx.x < 2 * TEAM) {
        prepare_head<NORM, ROTARY>(shared.fresh[0], head_of(k, problem.k, 0, shared_head), k_gain,
                                   problem.epsilon, rotation, 1);
    } else if (threadIdx.x < 3 * TEAM) {
        prepare_head<false, false>(shared.fresh[1], head_of(v, problem.v, 0, shared_head), k_gain,
                                   0, rotation, 1);
    }
    __syncthreads();
    if (split == 0 && head % GROUP == 0) {
        for (int i = threadIdx.x; i < SIZE; i += THREADS) {
            keys[place * SIZE + i] = shared.fresh[0][i];
            values[place * SIZE + i] = shared.fresh[1][i];
        }
    }

    Partial<RUN> partial;
    while (true) {
        round.take_fresh(shared, first);
        round.add_to(partial, shared.query, first, end);
        first += splits * ROUND;
        if (first >= end) break;
        round.load(first);
    }
    store_for_team(shared.partials[threadIdx.x / TEAM], partial);
    __syncthreads();

    const int teams = minimum(TEAMS, ((end - start - split * ROUND) * LANES + TEAM - 1) / TEAM);
    const int at = threadIdx.x;
    parts += head * gridDim.z * (SIZE + 2);
    if (at < SIZE) {
        const Partial<1> whole = joined(shared.partials[0], teams, at);
        if (splits == 1) {
            out[head * SIZE + at] = convert<Out>(whole.sums[0] / whole.total);
            return;
        }
        f32* const stored = parts + split * (SIZE + 2);
        stored[at] = whole.sums[0];
        if (at == 0) {
            stored[SIZE] = whole.largest;
            stored[SIZE + 1] = whole.total;
        }
        __threadfence();
    }
    if (splits == 1) return;

    __syncthreads();
    if (threadIdx.x == 0) {
        shared.is_last = atomicInc(arrivals + head, splits - 1) == splits - 1;
        __threadfence();
    }
    __syncthreads();
    if (!shared.is_last || at >= SIZE) return;
    const Partial<1> whole = joined<volatile f32>(parts, splits, at);
    out[head * SIZE + at] = convert<Out>(whole.sums[0] / whole.total);
}
