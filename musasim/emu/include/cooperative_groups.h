// Blocks and tiles as objects. There is no grid group: blocks run one after another.
#pragma once

#include "emu/sync.h"

namespace cooperative_groups {

struct thread_block {
    static void sync() { __syncthreads(); }
    static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned num_threads() { return size(); }
    static unsigned thread_rank() { return musa_emu::thread_number(); }
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_index() { return blockIdx; }
    static dim3 group_dim() { return blockDim; }
};

template <unsigned SIZE, class Parent = void>
class thread_block_tile {
    static_assert(SIZE && SIZE <= 32 && !(SIZE & (SIZE - 1)),
                  "a tile has 1, 2, 4, 8, 16 or 32 threads");

    static unsigned first_lane() { return musa_emu::lane_index() % 32 / SIZE * SIZE; }
    static unsigned mask() { return musa_emu::ALL_LANES >> (32 - SIZE) << first_lane(); }

public:
    static void sync() { __syncwarp(mask()); }
    static constexpr unsigned size() { return SIZE; }
    static constexpr unsigned num_threads() { return SIZE; }
    static unsigned thread_rank() { return musa_emu::thread_number() % SIZE; }
    static unsigned meta_group_rank() { return musa_emu::thread_number() / SIZE; }
    static unsigned meta_group_size() { return (thread_block::size() + SIZE - 1) / SIZE; }

    static unsigned ballot(int predicate) {
        return __ballot_sync(mask(), predicate) >> first_lane();
    }
    static int any(int predicate) { return ballot(predicate) != 0; }
    static int all(int predicate) { return ballot(!predicate) == 0; }

    template <class T>
    static T shfl(T value, int source) {
        return __shfl_sync(mask(), value, source, SIZE);
    }
    template <class T>
    static T shfl_up(T value, unsigned delta) {
        return __shfl_up_sync(mask(), value, delta, SIZE);
    }
    template <class T>
    static T shfl_down(T value, unsigned delta) {
        return __shfl_down_sync(mask(), value, delta, SIZE);
    }
    template <class T>
    static T shfl_xor(T value, unsigned flip) {
        return __shfl_xor_sync(mask(), value, flip, SIZE);
    }
};

inline thread_block this_thread_block() { return {}; }

template <unsigned SIZE>
thread_block_tile<SIZE> tiled_partition(const thread_block &) {
    return {};
}

template <class Group>
void sync(const Group &group) {
    group.sync();
}

}  // namespace cooperative_groups
