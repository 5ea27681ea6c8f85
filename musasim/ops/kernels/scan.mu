// Running sums along each part of each line, on top of `carries` (the sums of the other parts).
// A lane sums RUN neighbours, the team scans those sums, and the lane then writes its run.

#include "functions.h"
#include "lines.h"

DEVICE Total plus(Total a, Total b) { return Total(wrapping(a) + wrapping(b)); }

extern "C" __global__ void __launch_bounds__(THREADS)
scan(T* out, const T* x, const Total* carries, bool exclusive, bool reverse, const Lines lines) {
    __shared__ Total sums[THREADS];
    const int thread = thread_number();
    for_each_line<1>(lines, [&](const Team& team) {
        const Index length = team.end - team.begin;
        const Index origin = team.start + (reverse ? team.end - 1 : team.begin) * team.stride;
        const Index step = reverse ? -team.stride : team.stride;
        Total carry = carries ? carries[team.number] : Total(0);

        for (Index done = 0; done < Index(lines.span); done += team.lanes * RUN) {
            const Index first = done + team.lane * RUN;
            Total run[RUN], sum = 0;
#pragma unroll
            for (int e = 0; e < RUN; e++) {
                run[e] = first + e < length ? convert<Total>(x[origin + (first + e) * step]) : 0;
                sum = plus(sum, run[e]);
            }
            __syncthreads();
            sums[thread] = sum;
            for (int distance = 1; distance < team.lanes; distance *= 2) {
                __syncthreads();
                if (team.lane >= distance) sum = plus(sums[thread - distance * team.gap], sum);
                __syncthreads();
                sums[thread] = sum;
            }
            __syncthreads();
            sum = team.lane ? plus(carry, sums[thread - team.gap]) : carry;
            carry = plus(carry, sums[thread + (team.lanes - 1 - team.lane) * team.gap]);
#pragma unroll
            for (int e = 0; e < RUN; e++) {
                const Total before = sum;
                sum = plus(sum, run[e]);
                if (first + e < length)
                    out[origin + (first + e) * step] = convert<T>(exclusive ? before : sum);
            }
        }
    });
}
