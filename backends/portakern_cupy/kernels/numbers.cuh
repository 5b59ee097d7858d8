// Scalar types, their conversions, and reductions over the lanes of a warp.
#pragma once

#include "ptx.cuh"

#define DEVICE __device__ __forceinline__

using byte = unsigned char;
using int64 = long long;
using uint64 = unsigned long long;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;
using float64 = double;

// NVRTC has no standard library.
template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};

template <class T>
constexpr bool kIsHalf = sizeof(T) == 2;

// The accumulation type: sums of T run in it.
template <class T>
using Acc = typename Choice<kSame<T, double>, double, float>::Type;

constexpr double kLog2E = 1.4426950408889634;

template <class S>
DEVICE S infinity() {
  return S(__uint_as_float(0x7f800000u));
}

template <class S>
DEVICE S not_a_number() {
  return S(__uint_as_float(0x7fc00000u));
}

template <class To, class From>
DEVICE To convert(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else {
    return To(Acc<From>(x));
  }
}

// Rounds two floats into one register, the first in its low half.
template <class T>
DEVICE unsigned pack(float low, float high) {
  if constexpr (kSame<T, float16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
  }
}

template <class T>
DEVICE void unpack(unsigned pair, float& low, float& high) {
  if constexpr (kSame<T, float16>) {
    const float2 both = __half22float2(reinterpret_cast<const __half2&>(pair));
    low = both.x, high = both.y;
  } else {
    low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000u);
  }
}

// A product that is never fused into a later sum, so that two kernels get equal bits.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class S>
DEVICE S natural_exp(S x) {
  return exp2(x * S(kLog2E));
}

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE int64 clamp(int64 x, int64 low, int64 high) {
  return x < low ? low : x > high ? high : x;
}

// Takes the next coordinate, fastest first, out of a flat index.
template <class Index>
DEVICE int peel(Index& index, int size) {
  const Index rest = index / Index(size);
  const int coordinate = int(index - rest * Index(size));
  index = rest;
  return coordinate;
}

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x % kWarpSize; }
DEVICE int warp_id() { return threadIdx.x / kWarpSize; }
DEVICE uint64 grid_thread_id() { return uint64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Combines x over each aligned run of `lanes` lanes, a power of two. With a `spacing`,
// only lanes that far apart are combined. Every lane gets the result.
template <class T, class Combine>
DEVICE T reduce_lanes(T x, Combine combine, int lanes = kWarpSize, int spacing = 1) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= spacing && distance < lanes) {
      x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
    }
  }
  return x;
}

template <class T>
DEVICE T sum_lanes(T x, int lanes = kWarpSize, int spacing = 1) {
  return reduce_lanes(x, [](T a, T b) { return a + b; }, lanes, spacing);
}

// Sums x over this lane and those before it.
DEVICE int scan_lanes(int x) {
  const int lane = lane_id();
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_sync(kAllLanes, x, max(lane - distance, 0));
    if (lane >= distance) x += earlier;
  }
  return x;
}

// Like fmax, it ignores NaN.
template <class T>
DEVICE T max_lanes(T x, int lanes = kWarpSize) {
  return reduce_lanes(x, [](T a, T b) { return max(a, b); }, lanes);
}

template <class T>
DEVICE T min_lanes(T x) {
  return reduce_lanes(x, [](T a, T b) { return min(a, b); });
}

template <class T>
DEVICE T or_lanes(T x, int lanes = kWarpSize) {
  return reduce_lanes(x, [](T a, T b) { return a | b; }, lanes);
}
