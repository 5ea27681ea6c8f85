// mcc includes this before every MUSA source file. It is precompiled.
#ifndef MUSA_EMU_PRELUDE_H
#define MUSA_EMU_PRELUDE_H

#include <assert.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "../musa_runtime.h"
#include "atomics.h"
#include "device_math.h"

#define __builtin_assume(condition) ((void)0)

// Cycles of the 1.5 GHz clock that the card reports.
inline long long clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * 1000000000ll + now.tv_nsec) / 2 * 3;
}

__attribute__((always_inline)) inline void __trap() {
    [](void) __attribute__((noinline)) {
        musa_emu::services().fail(musaErrorLaunchFailure, "called __trap",
                                  __builtin_return_address(0));
    }();
    __builtin_unreachable();
}

namespace musa_emu {

// `kernel<<<configuration>>>(arguments)` becomes `(configure(configuration), kernel(arguments))`.
inline void configure(dim3 grid, dim3 block, size_t shared_bytes = 0,
                      musaStream_t stream = nullptr) {
    musaEmuPushConfiguration(grid, block, shared_bytes, stream);
}

// On the host, this is all that a kernel does.
template <class... Argument>
void launch(const void *kernel, const Argument &...argument) {
    const volatile void *addresses[] = {__builtin_addressof(argument)..., nullptr};
    musaEmuLaunchConfigured(kernel, const_cast<void **>(addresses));
}

}  // namespace musa_emu

#endif
