// Prints a digest of each exactly specified intrinsic over awkward and random inputs.
// With its names respelt this is a CUDA program too; see tests/emu/on_nvidia.py.
// With an argument it prints every result instead, to find where two runs differ.
#include <musa_bf16.h>
#include <musa_fp16.h>
#include <stdio.h>
#include <string.h>

typedef unsigned long long u64;
typedef __mt_bfloat16 bf16;
constexpr int EDGES = 16, THREADS = EDGES * EDGES, BLOCKS = 8, COUNT = BLOCKS * THREADS;
constexpr unsigned ALL = 0xffffffff;

// 0, -0, 1, -1.5, 2.5, a tie for half, half's overflow, half's underflow, a tie for bfloat16,
// 2^31, -2^31, the largest float, a subnormal, both infinities and NaN.
__constant__ unsigned edges[EDGES] = {0, 0x80000000, 0x3f800000, 0xbfc00000, 0x40200000, 0x3f801000,
                                      0x477ff000, 0x33000000, 0x3f818000, 0x4f000000, 0xcf000000,
                                      0x7f7fffff, 0x00000123, 0x7f800000, 0xff800000, 0x7fc00000};

__device__ unsigned input(int which) {
    if (blockIdx.x == 0) return edges[(which == 1 ? threadIdx.x / EDGES : threadIdx.x * (which + 1)) % EDGES];
    u64 x = (blockIdx.x * THREADS + threadIdx.x + 1) * 0x9e3779b97f4a7c15ull * (2 * which + 1);
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9ull >> 32;
    // Most exponents stay within reach of half.
    return blockIdx.x == 1 ? x : (x & 0x807fffff) | (100 + x % 45) << 23;
}

// NaNs differ in their payload from one machine to the next.
__device__ u64 bits(float x) { return x != x ? 1 : __float_as_uint(x); }
__device__ u64 bits(double x) { return x != x ? 1 : __double_as_longlong(x); }
__device__ u64 bits(half x) { return bits(__half2float(x)); }
__device__ u64 bits(bf16 x) { return bits(__bfloat162float(x)); }
__device__ u64 bits(half2 v) { return bits(v.x) << 32 | bits(v.y); }
template <class Integer>
__device__ u64 bits(Integer x) { return x; }

#define ROUNDED(X, name, arguments) \
    X(name##_rn arguments) X(name##_rz arguments) X(name##_ru arguments) X(name##_rd arguments)
#define SMALL(X, p, q, r) \
    X(p + q) X(p - q) X(p * q) X(__hfma(p, q, r)) X(__hmax(p, q)) X(__hmin(p, q)) X(__hmax_nan(p, q)) \
    X(__hneg(p)) X(__habs(p)) X(p < q) X(p != q) X(__hne(p, q)) X(__hgeu(p, q)) X(__hisnan(p)) \
    X(__hisinf(p)) X(hrint(p)) X(hfloor(p)) X(__hadd_sat(p, q)) X(__hfma_relu(p, q, r))
#define EXPRESSIONS(X) \
    ROUNDED(X, __float2int, (a)) ROUNDED(X, __float2uint, (a)) ROUNDED(X, __float2ll, (a)) \
    ROUNDED(X, __float2ull, (a)) ROUNDED(X, __double2int, (d)) ROUNDED(X, __double2ull, (d)) \
    ROUNDED(X, __int2float, (i)) ROUNDED(X, __ull2float, (wide)) ROUNDED(X, __ll2double, (wide)) \
    ROUNDED(X, __double2float, (d)) ROUNDED(X, __float2half, (a)) ROUNDED(X, __float2bfloat16, (a)) \
    ROUNDED(X, __half2int, (g)) ROUNDED(X, __int2half, (i >> 14)) ROUNDED(X, __bfloat162short, (s)) \
    ROUNDED(X, __fadd, (a, b)) ROUNDED(X, __fmul, (a, b)) ROUNDED(X, __fdiv, (a, b)) \
    ROUNDED(X, __fmaf, (a, b, c)) ROUNDED(X, __fsqrt, (a)) ROUNDED(X, __frcp, (a)) \
    X(__double2half(d)) X(__double2bfloat16(d)) X(__ll2bfloat16_rn(wide)) X(int(g)) \
    X(__saturatef(a)) X(fminf(a, b)) X(max(a, b)) X(rintf(a)) X(roundf(a)) X(min(i, v)) \
    SMALL(X, g, h, k) SMALL(X, s, t, __float2bfloat16(c)) \
    X(__hfma2(half2(g, h), half2(h, k), half2(k, g))) X(half2(g, h) != half2(g, k)) \
    X(__hlt2(half2(g, h), half2(h, k))) X(__lowhigh2highlow(__floats2half2_rn(a, b))) \
    X(__popc(u)) X(__clz(i)) X(__clzll(wide)) X(__ffs(i)) X(__brev(u)) X(__mulhi(i, j)) X(__umulhi(u, v)) \
    X(__umul64hi(wide, wide)) X(__mul24(i, j)) X(__umul24(u, v)) X(__rhadd(i, j)) X(__sad(i, j, w)) \
    X(__byte_perm(u, v, w & 0x7777)) X(__funnelshift_l(u, v, w)) X(__funnelshift_r(u, v, w)) \
    X(__dp4a(i, j, int(w))) X(__dp4a(u, v, w)) \
    X(__shfl_sync(ALL, u, w % 64)) X(__shfl_sync(ALL, d, 11, 8)) X(__shfl_up_sync(ALL, u, 3, 16)) \
    X(__shfl_down_sync(ALL, a, 5)) X(__shfl_down_sync(ALL, u, 3, 8)) X(__shfl_xor_sync(ALL, g, 9)) \
    X(__shfl_xor_sync(ALL, u, 8, 8)) X(__ballot_sync(ALL, u & 8)) X(__any_sync(ALL, u % 37 == 0)) \
    X(__all_sync(ALL, u % 37)) X(__match_any_sync(ALL, u % 5)) X(__reduce_add_sync(ALL, u)) \
    X(__reduce_max_sync(ALL, i)) X(__syncthreads_count(u % 3)) X(__syncthreads_and(u % 500)) \
    X(threadIdx.x % 4 ? 0 : __ballot_sync(0x11111111, v & 16))

__global__ void evaluate(u64 *results) {
    const unsigned u = input(0), v = input(1), w = input(2);
    const int i = u, j = v;
    const u64 wide = u64(u) << 32 | v;
    const float a = __uint_as_float(u), b = __uint_as_float(v), c = __uint_as_float(w);
    const double d = blockIdx.x ? __dmul_rn(a, b) : a;
    const half g = __float2half(a), h = __float2half(b), k = __float2half(c);
    const bf16 s = __float2bfloat16(a), t = __float2bfloat16(b);
    results += blockIdx.x * THREADS + threadIdx.x;
#define STORE(expression) *results = bits(expression), results += COUNT;
    EXPRESSIONS(STORE)
}

int main(int argc, char **) {
#define NAME(expression) #expression,
    const char *names[] = {EXPRESSIONS(NAME)};
    u64 *results;
    musaMallocHost(&results, sizeof names / sizeof *names * COUNT * sizeof *results);
    evaluate<<<BLOCKS, THREADS>>>(results);
    if (musaGetLastError() || musaDeviceSynchronize()) return 1;
    for (const char *name : names) {
        unsigned digest = 0;
        for (int index = 0; index < COUNT; ++index, ++results) {
            digest = (digest * 0x100000001b3ull + *results % 0xfffffffb) % 0xfffffffb;
            if (argc > 1) printf("%s %d: %llx\n", name, index, *results);
        }
        printf("%s: %08x\n", name, digest);
    }
}
