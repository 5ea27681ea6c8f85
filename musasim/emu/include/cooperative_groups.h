// Groups of threads as objects: the grid, a block, and any of one warp's lanes, up to 32.
#pragma once

#include "emu/integers.h"
#include "emu/sync.h"

namespace cooperative_groups {

namespace detail {

inline unsigned lane() { return musa_emu::lane_index() % 32; }

// The members of the mask from the given rank on.
inline unsigned from_rank(unsigned mask, unsigned rank) {
    while (rank--) mask &= mask - 1;
    return mask;
}

}  // namespace detail

class thread_group {
public:
    // The members among the caller's 32 lanes, or 0 for the whole block.
    unsigned musa_emu_mask;

    void sync() const { musa_emu_mask ? __syncwarp(musa_emu_mask) : __syncthreads(); }
    unsigned size() const {
        return musa_emu_mask ? __popc(musa_emu_mask) : blockDim.x * blockDim.y * blockDim.z;
    }
    unsigned num_threads() const { return size(); }
    unsigned thread_rank() const {
        return musa_emu_mask ? __popc(musa_emu_mask & ((1u << detail::lane()) - 1))
                             : musa_emu::thread_number();
    }
};

struct thread_block : thread_group {
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_index() { return blockIdx; }
    static dim3 group_dim() { return blockDim; }
    static dim3 dim_threads() { return blockDim; }
};

inline thread_block this_thread_block() { return {}; }

struct grid_group {
    using Count = unsigned long long;
    static bool is_valid() { return false; }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 group_dim() { return gridDim; }
    static Count num_blocks() { return Count(gridDim.x) * gridDim.y * gridDim.z; }
    static Count block_rank() {
        return blockIdx.x + gridDim.x * (blockIdx.y + Count(gridDim.y) * blockIdx.z);
    }
    static Count size() { return num_blocks() * this_thread_block().size(); }
    static Count num_threads() { return size(); }
    static Count thread_rank() {
        return block_rank() * this_thread_block().size() + musa_emu::thread_number();
    }
    __attribute__((noinline)) static void sync() {
        musa_emu::services().fail(musaErrorLaunchFailure,
                                  "synchronised the grid, which needs a cooperative launch",
                                  __builtin_return_address(0));
    }
};

inline grid_group this_grid() { return {}; }

class coalesced_group : public thread_group {
public:
    coalesced_group(unsigned mask, unsigned rank_in_parent = 0, unsigned groups_in_parent = 1)
        : thread_group{mask}, rank_in_parent(rank_in_parent), groups_in_parent(groups_in_parent) {}

    unsigned meta_group_rank() const { return rank_in_parent; }
    unsigned meta_group_size() const { return groups_in_parent; }

    unsigned ballot(int predicate) const {
        return by_rank(__ballot_sync(musa_emu_mask, predicate));
    }
    int any(int predicate) const { return ballot(predicate) != 0; }
    int all(int predicate) const { return ballot(!predicate) == 0; }
    template <class T>
    unsigned match_any(T value) const {
        return by_rank(__match_any_sync(musa_emu_mask, value));
    }

    template <class T>
    T shfl(T value, unsigned rank) const {
        static_assert(sizeof(T) <= 32, "a group's shuffle moves at most 32 bytes");
        const unsigned source = musa_emu::lane_index() / 32 * 32 + lane_of(rank % size());
        uint64_t words[(sizeof(T) + 7) / 8] = {};
        __builtin_memcpy(words, static_cast<void *>(&value), sizeof value);
        for (uint64_t &word : words) word = musa_emu::read_lane(musa_emu_mask, word, source);
        __builtin_memcpy(static_cast<void *>(&value), words, sizeof value);
        return value;
    }
    template <class T>
    T shfl_up(T value, unsigned delta) const {
        return shfl(value, thread_rank() - (delta <= thread_rank() ? delta : 0));
    }
    template <class T>
    T shfl_down(T value, unsigned delta) const {
        return shfl(value, thread_rank() + (delta < size() - thread_rank() ? delta : 0));
    }

private:
    unsigned rank_in_parent, groups_in_parent;

    unsigned lane_of(unsigned rank) const {
        return __builtin_ctz(detail::from_rank(musa_emu_mask, rank));
    }
    unsigned by_rank(unsigned lanes) const {
        unsigned ranks = 0, rank = 0;
        for (unsigned rest = musa_emu_mask; rest; rest &= rest - 1)
            ranks |= unsigned((lanes & rest & -rest) != 0) << rank++;
        return ranks;
    }
};

inline coalesced_group coalesced_threads(int line = __builtin_LINE()) { return __activemask(line); }

inline coalesced_group tiled_partition(const thread_group &parent, unsigned size) {
    const unsigned lanes = parent.musa_emu_mask ? parent.musa_emu_mask : musa_emu::ALL_LANES;
    const unsigned onward = detail::from_rank(lanes, parent.thread_rank() % 32 / size * size);
    return {onward & ~detail::from_rank(onward, size), parent.thread_rank() / size,
            (parent.size() + size - 1) / size};
}

inline coalesced_group labeled_partition(const coalesced_group &parent, int label) {
    return __match_any_sync(parent.musa_emu_mask, label);
}

inline coalesced_group binary_partition(const coalesced_group &parent, bool predicate) {
    const unsigned yes = __ballot_sync(parent.musa_emu_mask, predicate);
    return {predicate ? yes : parent.musa_emu_mask & ~yes, predicate, 2};
}

template <unsigned SIZE, class Parent = void>
struct thread_block_tile : coalesced_group {
    static_assert(SIZE && SIZE <= 32 && !(SIZE & (SIZE - 1)),
                  "a tile has 1, 2, 4, 8, 16 or 32 threads");

    explicit thread_block_tile(const coalesced_group &lanes) : coalesced_group(lanes) {}
    template <class Other>
    thread_block_tile(const thread_block_tile<SIZE, Other> &tile) : coalesced_group(tile) {}

    static constexpr unsigned size() { return SIZE; }
    static constexpr unsigned num_threads() { return SIZE; }
    template <class T>
    T shfl_xor(T value, unsigned flip) const {
        return shfl(value, thread_rank() ^ flip);
    }
};

template <unsigned SIZE>
thread_block_tile<SIZE> tiled_partition(const thread_group &parent) {
    return thread_block_tile<SIZE>(tiled_partition(parent, SIZE));
}

template <class Group>
void sync(const Group &group) {
    group.sync();
}

#define MUSA_EMU_GROUP_OPERATOR(name, result) \
    template <class T> \
    struct name { \
        T operator()(T a, T b) const { return result; } \
    };
MUSA_EMU_GROUP_OPERATOR(plus, a + b)
MUSA_EMU_GROUP_OPERATOR(less, b < a ? b : a)
MUSA_EMU_GROUP_OPERATOR(greater, a < b ? b : a)
MUSA_EMU_GROUP_OPERATOR(bit_and, a & b)
MUSA_EMU_GROUP_OPERATOR(bit_or, a | b)
MUSA_EMU_GROUP_OPERATOR(bit_xor, a ^ b)

template <class T, class Combine = plus<T>>
T inclusive_scan(const coalesced_group &group, T value, Combine combine = {}) {
    for (unsigned delta = 1; delta < group.size(); delta *= 2) {
        const T earlier = group.shfl_up(value, delta);
        if (delta <= group.thread_rank()) value = combine(earlier, value);
    }
    return value;
}

template <class T, class Combine = plus<T>>
T exclusive_scan(const coalesced_group &group, T value, Combine combine = {}) {
    const T earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
    return group.thread_rank() ? earlier : T{};
}

template <class T, class Combine>
T reduce(const coalesced_group &group, T value, Combine combine) {
    return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

}  // namespace cooperative_groups
