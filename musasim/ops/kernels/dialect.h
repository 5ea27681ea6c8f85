// What MUSA and CUDA spell differently, and the few words that every kernel uses.
// There are no standard headers here: run-time compilers have none.

#if defined(__MUSACC__) || defined(__MUSA__)
#ifndef __MUSACC_RTC__
#include <musa_runtime.h>
#endif
#if USES_F16
#include <musa_fp16.h>
#endif
#if USES_BF16
#include <musa_bf16.h>
typedef __mt_bfloat16 bf16;
#endif
#if USES_WMMA
#include <mma.h>
namespace wmma = mtmusa::wmma;
#endif
#else
#if USES_F16
#include <cuda_fp16.h>
#endif
#if USES_BF16
#include <cuda_bf16.h>
typedef __nv_bfloat16 bf16;
#endif
#if USES_WMMA
#include <mma.h>
namespace wmma = nvcuda::wmma;
#endif
#endif

#define DEVICE __device__ __forceinline__

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

template <class To, class From> DEVICE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The ends of a type's order: for floats the infinities, which every value can tie with.
template <class Of> struct Limits {
    static constexpr bool is_float = false;
    static constexpr bool is_signed = Of(-1) < Of(0);
    static DEVICE Of highest() { return Of(~0ull >> (64 - 8 * sizeof(Of) + is_signed)); }
    static DEVICE Of lowest() { return is_signed ? Of(-1 - (i64)highest()) : Of(0); }
};
template <> struct Limits<f32> {
    static constexpr bool is_float = true, is_signed = true;
    static DEVICE f32 highest() { return bit_cast<f32>(0x7f800000u); }
    static DEVICE f32 lowest() { return -highest(); }
};
template <> struct Limits<f64> {
    static constexpr bool is_float = true, is_signed = true;
    static DEVICE f64 highest() { return bit_cast<f64>(0x7ff0000000000000ull); }
    static DEVICE f64 lowest() { return -highest(); }
};

// widen(x) is x in the type that arithmetic is done in; convert<To>(x) is dtypes.convert.
template <class Of> DEVICE Of widen(Of x) { return x; }
template <class To> struct Convert {
    template <class From> static DEVICE To from(From x) {
        if (Limits<From>::is_float && !Limits<To>::is_float) {
            if (x != x) return To(0);
            if (x >= From(Limits<To>::highest())) return Limits<To>::highest();
            if (x <= From(Limits<To>::lowest())) return Limits<To>::lowest();
        }
        return To(x);
    }
};
template <> struct Convert<bool> {
    template <class From> static DEVICE bool from(From x) { return x != From(0); }
};
#if USES_F16
typedef __half f16;
DEVICE f32 widen(f16 x) { return __half2float(x); }
template <> struct Convert<f16> {
    template <class From> static DEVICE f16 from(From x) { return __float2half(f32(x)); }
};
#endif
#if USES_BF16
DEVICE f32 widen(bf16 x) { return bit_cast<f32>(u32(bit_cast<u16>(x)) << 16); }
template <> struct Convert<bf16> {
    template <class From> static DEVICE bf16 from(From x) { return __float2bfloat16(f32(x)); }
};
#endif
template <class To, class From> DEVICE To convert(From x) { return Convert<To>::from(widen(x)); }

// Two to the power x, to a few parts in ten million. Below the normal floats it may be zero.
constexpr f32 LOG2_E = 1.44269504f;
DEVICE f32 quick_exp2(f32 x) {
#if defined(__MUSACC__) || defined(__MUSA__)
    return exp2f(x);
#else
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#endif
}

// Unlike fmax and fmin, these keep a NaN from either side.
template <class Of> DEVICE Of maximum(Of a, Of b) { return a > b || a != a ? a : b; }
template <class Of> DEVICE Of minimum(Of a, Of b) { return a < b || a != a ? a : b; }
#if !defined(__MUSACC__) && !defined(__MUSA__) && __CUDA_ARCH__ >= 800
template <> DEVICE f32 maximum(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
template <> DEVICE f32 minimum(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Elements that move in accesses of up to 16 bytes. The address must be aligned to match.
template <class Of, int Count>
struct alignas(sizeof(Of) * Count < 16 ? sizeof(Of) * Count : 16) Pack {
    Of at[Count];
};
template <class To, class From, int Count>
DEVICE Pack<To, Count> converted(const Pack<From, Count>& pack) {
    Pack<To, Count> result;
#pragma unroll
    for (int e = 0; e < Count; e++) result.at[e] = convert<To>(pack.at[e]);
    return result;
}

template <int Bytes> struct Word { typedef Pack<u32, Bytes / 4> Type; };
template <> struct Word<1> { typedef u8 Type; };
template <> struct Word<2> { typedef u16 Type; };

// Packs move as plain words, because the 16-bit floats' own copies go an element at a time.
template <int Count, class Of> DEVICE Pack<Of, Count> load_pack(const Of* from) {
    typedef typename Word<sizeof(Of) * Count>::Type Bits;
    const Bits bits = *reinterpret_cast<const Bits*>(from);
    return bit_cast<Pack<Of, Count>>(bits);
}
template <int Count, class Of> DEVICE void store_pack(Of* to, const Pack<Of, Count>& pack) {
    typedef typename Word<sizeof(Of) * Count>::Type Bits;
    *reinterpret_cast<Bits*>(to) = bit_cast<Bits>(pack);
}

// For small weights, which the cache should keep from one run of a model to the next.
template <int Count, class Of> DEVICE Pack<Of, Count> load_lasting(const Of* from) {
#if !defined(__MUSACC__) && !defined(__MUSA__) && __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Of) * Count % 16 == 0) {
        Pack<u32, sizeof(Of) * Count / 4> words;
        u64 policy;
        asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
#pragma unroll
        for (int w = 0; w < sizeof words / 4; w += 4)
            asm("ld.global.nc.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                : "=r"(words.at[w]), "=r"(words.at[w + 1]), "=r"(words.at[w + 2]),
                  "=r"(words.at[w + 3])
                : "l"((const u32*)from + w), "l"(policy));
        return bit_cast<Pack<Of, Count>>(words);
    }
#endif
    return load_pack<Count>(from);
}

// A divisor with its reciprocal, as layout.divisor makes it. `n` must not be negative.
struct Divisor {
    i64 value;
    u32 magic, shift;
};
DEVICE i32 quotient(i32 n, const Divisor& by) {
    return i32((u32((u64(u32(n)) * by.magic) >> 32) + u32(n)) >> by.shift);
}
DEVICE i64 quotient(i64 n, const Divisor& by) { return n / by.value; }

// Takes the last coordinate off a flat index, and returns it.
template <class Of> DEVICE Of split_off(Of& index, const Divisor& extent) {
    const Of whole = index;
    index = quotient(whole, extent);
    return whole - index * Of(extent.value);
}

// Visits 0 to count - 1 with a one-dimensional grid of any size. It needs the type `Index`.
#define FOR_EACH(i, count)                                             \
    for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < Index(count); \
         i += Index(gridDim.x) * blockDim.x)
