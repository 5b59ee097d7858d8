// All the inline PTX. The test emulator replaces this header and nothing else.
#ifndef PORTAKERN_PTX_CUH
#define PORTAKERN_PTX_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace ptx {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

// The same at the cost of a register. Otherwise sm_90 code derives the address from the
// block's place in its cluster wherever it is used, several times in a step of a loop.
__device__ __forceinline__ char* held_shared_memory() {
  unsigned address = __cvta_generic_to_shared(shared_memory());
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Returns its argument. The compiler then adds constants to that as offsets in the
// instruction, rather than carry a second pointer for each.
__device__ __forceinline__ const char* opaque(const char* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Starts a 16-byte copy into shared memory. If `present` is false, zeros arrive and
// `source` is not read.
__device__ __forceinline__ void copy_async(void* target, const void* source,
                                           bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "r"(present ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(target) = present ? *static_cast<const uint4*>(source) : uint4{};
#endif
}

// Completes this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Loads four 8 x 8 matrices. Lane 8j + r points at row r of matrix j.
__device__ __forceinline__ void load_matrices(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(unsigned (&m)[4],
                                                         const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16 x 8) += a (16 x 16) b (16 x 8). The first argument only selects the type.
__device__ __forceinline__ void mma(__half, float& c0, float& c1, float& c2, float& c3,
                                    const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma(__nv_bfloat16, float& c0, float& c1, float& c2,
                                    float& c3, const unsigned (&a)[4], unsigned b0,
                                    unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace ptx

#endif
