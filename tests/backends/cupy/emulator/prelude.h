// Lets a host compiler read CUDA source: the built-ins, and ptx.cuh's functions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "simt.h"

#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
// For banks.cpp, each use of a helper must be a place of its own in the code.
#ifdef __SANITIZE_ADDRESS__
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __launch_bounds__(...)
#define __grid_constant__

#define threadIdx simt::thread_index
#define blockIdx simt::block_index
#define blockDim simt::block_size

using std::exp2, std::fabs, std::log, std::tanh;

// CUDA's overloads ignore NaN. Mixed types are left undefined, to fail here.
inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline double max(double a, double b) { return a > b || b != b ? a : b; }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline float __uint_as_float(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// Each digit of `selector` picks one of the eight bytes of `low` and `high`.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = low | static_cast<unsigned long long>(high) << 32;
  const auto pick = [&](int i) {
    return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

inline int atomicAdd(int* address, int amount) { return (*address += amount) - amount; }

namespace simt {

inline int lane() { return thread_index.x % kLanes; }

inline void require_whole_warp(unsigned mask) {
  if (mask != 0xffffffffu) fail("only whole-warp masks are modelled");
}

template <class T>
T read_lane(int line, unsigned mask, T value, int source_lane) {
  require_whole_warp(mask);
  Shuffle operands = {0, 0, source_lane};
  std::memcpy(&operands.value, &value, sizeof value);
  meet_warp(shuffle, line, &operands);
  std::memcpy(&value, &operands.result, sizeof value);
  return value;
}

template <class T>
T read_lane_of_run(int line, unsigned mask, T value, int source, int width = kLanes) {
  return read_lane(line, mask, value, lane() / width * width + source % width);
}

inline bool any_lane(int line, unsigned mask, bool value) {
  require_whole_warp(mask);
  Vote operands = {value};
  meet_warp(vote_any, line, &operands);
  return operands.value;
}

inline unsigned lanes_alike(int line, unsigned mask, int value) {
  require_whole_warp(mask);
  Match operands = {value, 0};
  meet_warp(match_any, line, &operands);
  return operands.lanes;
}

inline unsigned ballot(int line, unsigned mask, bool value) {
  const unsigned alike = lanes_alike(line, mask, value);
  return value ? alike : ~alike;
}

}  // namespace simt

// Macros, so that threads waiting on different lines can be told apart.
#define __syncthreads() simt::meet_block(__LINE__)
#define __syncwarp() simt::meet_warp(nullptr, __LINE__, nullptr)
#define __any_sync(...) simt::any_lane(__LINE__, __VA_ARGS__)
#define __ballot_sync(...) simt::ballot(__LINE__, __VA_ARGS__)
#define __match_any_sync(...) simt::lanes_alike(__LINE__, __VA_ARGS__)
#define __shfl_sync(...) simt::read_lane_of_run(__LINE__, __VA_ARGS__)
#define __shfl_xor_sync(mask, value, distance) \
  simt::read_lane(__LINE__, mask, value, simt::lane() ^ (distance))

// Claiming its include guard leaves ptx.cuh out.
#define PORTAKERN_PTX_CUH

namespace ptx {

using simt::shared_memory;

inline char* held_shared_memory() { return shared_memory(); }
inline const char* opaque(const char* pointer) { return pointer; }

// Hardware may write at any time between here and the wait. Writing NaN now and the
// data then exposes both a missing wait and a missing barrier before the copy.
__forceinline__ void copy_async(void* target, const void* source, bool present) {
  simt::start_copy(target, source, present);
  *static_cast<__int128*>(target) = -1;
}

inline void wait_for_copies() { simt::finish_copies(); }

inline void load_matrices(unsigned (&m)[4], const void* row) {
  simt::MatrixLoad operands = {row, m};
  simt::meet_warp(simt::load_matrices, 0, &operands);
}

inline void load_matrices_transposed(unsigned (&m)[4], const void* row) {
  simt::MatrixLoad operands = {row, m};
  simt::meet_warp(simt::load_matrices_transposed, 0, &operands);
}

inline simt::WarpOperation mma_of(__half) { return simt::mma_float16; }
inline simt::WarpOperation mma_of(__nv_bfloat16) { return simt::mma_bfloat16; }

template <class T>
void mma(T type, float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4],
         unsigned b0, unsigned b1) {
  simt::Mma operands = {a, {b0, b1}, {c0, c1, c2, c3}};
  simt::meet_warp(mma_of(type), 0, &operands);
  c0 = operands.c[0], c1 = operands.c[1], c2 = operands.c[2], c3 = operands.c[3];
}

}  // namespace ptx

namespace simt {

template <class Arguments>
constexpr int size_of_arguments(void (*)(Arguments)) {
  return sizeof(Arguments);
}

template <class Arguments>
void call(void (*kernel)(Arguments), const void* arguments) {
  kernel(*static_cast<const Arguments*>(arguments));
}

}  // namespace simt

#define EXPORT_KERNEL(...)                                                 \
  extern "C" __attribute__((visibility("default"))) int argument_bytes() { \
    return simt::size_of_arguments(__VA_ARGS__);                           \
  }                                                                        \
  extern "C" __attribute__((visibility("default"))) void run_thread(       \
      const void* arguments) {                                             \
    simt::call(__VA_ARGS__, arguments);                                    \
  }
