// Copies from device memory to shared memory that run beside the arithmetic.
// Call start(), work on something else, then land(). After await_copies<n>() and a barrier, all but
// the latest n groups have arrived.

#if ASYNC_COPIES

// A branch or an ordinary store among the copies would make each wait for the last, so padding is
// copied too.
#ifdef __MUSACC__
#include <musa_pipeline.h>

// Threads spread over these zeros, since one cache line could not serve them all.
__device__ __align__(128) u8 zero_lines[32768];

template <u32 BYTES> DEVICE void copy_or_zeros(void* to, const void* from, bool inside) {
    const u32 place = (blockIdx.x * THREADS + threadIdx.x) * BYTES % sizeof zero_lines;
    __pipeline_memcpy_async(to, inside ? from : zero_lines + place, BYTES);
}
#else
#include <cuda_pipeline_primitives.h>

// The instruction fills with zeros what it is told not to read. The C call would branch on that.
template <u32 BYTES> DEVICE void copy_or_zeros(void* to, const void* from, bool inside) {
    const u32 place = __cvta_generic_to_shared(to), read = inside ? BYTES : 0;
#define COPY_THROUGH(caches)                                            \
    asm volatile("cp.async." caches ".shared.global [%0], [%1], %2, %3;" \
                 :                                                      \
                 : "r"(place), "l"(from), "n"(BYTES), "r"(read)         \
                 : "memory")
    if constexpr (BYTES == 16) COPY_THROUGH("cg");
    else COPY_THROUGH("ca");
}
#endif

template <class Of, int COUNT, bool FILLS_ZEROS = true> struct Copy {
    DEVICE void start(Of* to, const Of* from, bool inside, Of filler) {
        if (!FILLS_ZEROS && !inside) return store_pack(to, repeated<Of, COUNT>(filler));
        copy_or_zeros<sizeof(Of) * COUNT>(to, from, inside);
    }
    DEVICE void land(Of*) {}
};
DEVICE void end_copy_group() { __pipeline_commit(); }
template <int PENDING> DEVICE void await_copies() { __pipeline_wait_prior(PENDING); }

#else

// With no direct path to shared memory, the values wait in registers.
template <class Of, int COUNT, bool FILLS_ZEROS = true> struct Copy {
    typedef typename Word<sizeof(Of) * COUNT>::Type Bits;
    Bits held;
    DEVICE void start(Of*, const Of* from, bool inside, Of filler) {
        held = bit_cast<Bits>(repeated<Of, COUNT>(filler));
        if (inside) held = *reinterpret_cast<const Bits*>(from);
    }
    DEVICE void land(Of* to) { *reinterpret_cast<Bits*>(to) = held; }
};
DEVICE void end_copy_group() {}
template <int PENDING> DEVICE void await_copies() {}

#endif

// For a kernel with nothing to do between start() and land(). Zeros unless `inside`.
template <int COUNT, class Of> DEVICE void copy_if(bool inside, Of* to, const Of* from) {
    Copy<Of, COUNT> copy;
    copy.start(to, from, inside, convert<Of>(0));
    copy.land(to);
}
