// Chooses the next token from its logits, and makes it the next launch's input. Each block finds
// the largest of its share, and the one that ends last does the rest.
// A draw is the largest of logit / temperature plus Gumbel noise, among the tokens that top-k and
// then top-p keep. The choice is -1 if a logit is NaN or the largest is infinite.
#include "lanes.h"

#define INFINITE Limits<f32>::highest()

constexpr int BINS = 256, LEVELS = 3, MAX_GAP = (1 << 8 * LEVELS) - 1, IN_FLIGHT = 4;
// A gap is how far a token's log-probability lies below the largest, in these steps.
constexpr f32 STEPS_PER_NAT = 1 << 19;

// Calls visit(logit, token) for this thread's share, in increasing order of tokens.
template <class Visit> DEVICE void each_logit(const Logit* logits, int count, Visit visit) {
    for (int first = threadIdx.x * RUN; first < count; first += IN_FLIGHT * THREADS * RUN) {
        Pack<Logit, RUN> runs[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
            runs[i] = load_pack<RUN>(logits + minimum(first + i * THREADS * RUN, count - RUN));
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
            const int token = first + i * THREADS * RUN;
            if (token >= count) break;
            UNROLL for (int j = 0; j < RUN; ++j) visit(widen(runs[i].at[j]), token + j);
        }
    }
}

struct Best {
    f32 score;
    int token;
};

// Of equal scores, the first token wins.
DEVICE Best best_of_team(Best best) {
    UNROLL for (int apart = 1; apart < TEAM; apart *= 2) {
        const Best other = {__shfl_xor_sync(~0u, best.score, apart),
                            __shfl_xor_sync(~0u, best.token, apart)};
        if (other.score > best.score || (other.score == best.score && other.token < best.token)) {
            best = other;
        }
    }
    return best;
}

DEVICE Best best_of_block(Best best) {
    __shared__ Best teams[THREADS / TEAM];
    best = best_of_team(best);
    __syncthreads();
    if (threadIdx.x % TEAM == 0) teams[threadIdx.x / TEAM] = best;
    __syncthreads();
    return best_of_team(teams[threadIdx.x % (THREADS / TEAM)]);
}

// The largest of all logits, in the block that ends last. `arrivals` is zero between launches.
DEVICE bool find_largest(Best& best, const Logit* logits, int count, volatile Best* parts,
                         u32* arrivals) {
    __shared__ bool is_last;
    const int stride = gridDim.x * THREADS * RUN;
    for (int first = (blockIdx.x * THREADS + threadIdx.x) * RUN; first < count; first += stride) {
        const Pack<Logit, RUN> run = load_pack<RUN>(logits + first);
        UNROLL for (int j = 0; j < RUN; ++j) {
            const f32 logit = widen(run.at[j]), score = logit == logit ? logit : INFINITE;
            if (score > best.score) best = {score, first + j};
        }
    }
    best = best_of_block(best);
    if (threadIdx.x == 0) {
        parts[blockIdx.x].score = best.score;
        parts[blockIdx.x].token = best.token;
        __threadfence();
        is_last = atomicInc(arrivals, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return false;
    const int part = minimum(threadIdx.x % TEAM, gridDim.x - 1);
    best = best_of_team({parts[part].score, parts[part].token});
    return true;
}

struct Distribution {
    const Logit* logits;
    int count;
    f32 largest, temperature;

    DEVICE f32 log_weight(f32 logit) const { return (logit - largest) * (1 / temperature); }
    DEVICE int gap(f32 logit) const { return fminf(-log_weight(logit) * STEPS_PER_NAT, MAX_GAP); }

    // The sum of the weights of the tokens up to a gap.
    DEVICE f32 total(int max_gap) const {
        __shared__ f32 teams[THREADS / TEAM];
        f32 sum = 0;
        each_logit(logits, count, [&](f32 logit, int) {
            if (gap(logit) <= max_gap) sum += __expf(log_weight(logit));
        });
        sum = sum_of_lanes<TEAM>(sum);
        if (threadIdx.x % TEAM == 0) teams[threadIdx.x / TEAM] = sum;
        __syncthreads();
        return sum_of_lanes<THREADS / TEAM>(teams[threadIdx.x % (THREADS / TEAM)]);
    }

    // The least gap, up to `max_gap`, within which the tokens' amounts reach `wanted`. It is found
    // a byte at a time. Amounts are integers, so that the order of the additions does not matter.
    template <class Amount> DEVICE int cutoff(int max_gap, u32 wanted, Amount amount_of) const {
        __shared__ u32 bins[BINS], found[2];
        int prefix = 0;
        for (int shift = 8 * (LEVELS - 1); shift >= 0; shift -= 8) {
            if (threadIdx.x < BINS) bins[threadIdx.x] = 0;
            __syncthreads();
            each_logit(logits, count, [&](f32 logit, int) {
                const int own = gap(logit);
                if (own >> shift >> 8 != prefix || own > max_gap || own == MAX_GAP) return;
                const u32 amount = amount_of(logit);
                if (amount) atomicAdd(bins + (own >> shift) % BINS, amount);
            });
            __syncthreads();
            if (threadIdx.x == 0) {
                int bin = 0;
                for (; bin < BINS - 1 && bins[bin] < wanted; ++bin) wanted -= bins[bin];
                found[0] = prefix * BINS + bin;
                found[1] = wanted;
            }
            __syncthreads();
            prefix = found[0];
            wanted = found[1];
        }
        return minimum(prefix, max_gap);
    }
};

DEVICE u32 mixed(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE int draw(const Distribution& all, const Settings& settings, u32 place) {
    int max_gap = MAX_GAP;
    if (settings.top_k) max_gap = all.cutoff(max_gap, settings.top_k, [](f32) { return 1u; });
    if (settings.top_p < 1) {
        const f32 whole = 1u << 31, unit = whole / all.total(max_gap);
        max_gap = all.cutoff(max_gap, u32(settings.top_p * whole), [&](f32 logit) {
            return u32(__expf(all.log_weight(logit)) * unit + 0.5f);
        });
    }
    const u32 stream = mixed(mixed(settings.seed) + place);
    Best best = {-INFINITE, 0};
    each_logit(all.logits, all.count, [&](f32 logit, int token) {
        if (all.gap(logit) > max_gap) return;
        const f32 uniform = ((mixed(mixed(token) ^ stream) >> 9) + 0.5f) / (1 << 23);
        const f32 score = all.log_weight(logit) - __logf(-logf(uniform));
        if (score > best.score) best = {score, token};
    });
    return best_of_block(best).token;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    next_token(i32* choices, const Logit* __restrict__ logits, i32 count, u32* words,
               i64* token, i64* place, u32* parts, i32 capacity) {
    Settings& stored = *reinterpret_cast<Settings*>(words);
    const Settings settings = {stored.temperature, stored.top_p, stored.top_k, stored.seed};
    const i64 own_place = *place;
    Best best = {-INFINITE, 0};
    Best* const bests = reinterpret_cast<Best*>(parts);
    if (!find_largest(best, logits, count, bests, &stored.arrivals)) return;
    if (fabsf(best.score) == INFINITE) {
        best.token = -1;
    } else if (settings.temperature > 0) {
        best.token = draw({logits, count, best.score, settings.temperature}, settings, own_place);
    }
    if (threadIdx.x) return;
    choices[own_place % capacity] = best.token;
    *token = maximum(best.token, 0);
    *place = own_place + 1;
}
