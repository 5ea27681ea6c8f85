// Writes several tokens' keys and values to the cache, and their queries to `queries`, which is
// [tokens, HEADS, SIZE]. A team takes one head of one token.
#include "decoding/heads.h"

extern "C" __global__ void __launch_bounds__(THREADS)
    append_to_cache(NEW_TOKENS, T* __restrict__ keys, T* __restrict__ values,
                    X* __restrict__ queries) {
    const int job = (blockIdx.x * THREADS + threadIdx.x) / TEAM, token = blockIdx.y;
    const Rotation rotation = rotation_of(cosines, sines, token);
    const int head = job < 2 * SHARED_HEADS ? job % SHARED_HEADS : job - 2 * SHARED_HEADS;
    const i64 row = (i64(head) * problem.capacity + place_of(problem, places, token)) * SIZE;
    if (job < SHARED_HEADS) {
        prepare_head<NORM, ROTARY>(keys + row, head_of(k, problem.k, token, head), k_gain,
                                   problem.epsilon, rotation, 1);
    } else if (job < 2 * SHARED_HEADS) {
        prepare_head<false, false>(values + row, head_of(v, problem.v, token, head), k_gain, 0,
                                   rotation, 1);
    } else if (head < HEADS) {
        prepare_head<NORM, ROTARY>(queries + (token * HEADS + head) * SIZE,
                                   head_of(q, problem.q, token, head), q_gain, problem.epsilon,
                                   rotation, 1);
    }
}
