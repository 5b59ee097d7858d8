// Each function of ptx.cuh on its own, or with USE_CUTE, NVIDIA's wrapper in its place.
#ifdef USE_CUTE
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#endif

struct Probe {
  Run<unsigned, 4>* first;
  Run<unsigned, 2>* second;
  Run<float, 4>* result;
};

template <class T>
DEVICE void probe_mma(const Probe& probe) {
  const auto a = probe.first[threadIdx.x];
  const auto b = probe.second[threadIdx.x];
  auto c = probe.result[threadIdx.x];
#ifdef USE_CUTE
  using Operation =
      typename Choice<kSame<T, float16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                      cute::SM80_16x8x16_F32BF16BF16F32_TN>::Type;
  Operation::fma(c.at[0], c.at[1], c.at[2], c.at[3], a.at[0], a.at[1], a.at[2], a.at[3],
                 b.at[0], b.at[1], c.at[0], c.at[1], c.at[2], c.at[3]);
#else
  ptx::mma(T(), c.at[0], c.at[1], c.at[2], c.at[3], a.at, b.at[0], b.at[1]);
#endif
  probe.result[threadIdx.x] = c;
}

template <bool kTransposed>
DEVICE void probe_load(const Probe& probe) {
  char* row = ptx::shared_memory() + 16 * threadIdx.x;
  const bool present = probe.second[threadIdx.x].at[0];
  Run<unsigned, 4> m;
#ifdef USE_CUTE
  using Chunk = cute::uint128_t;
  using Operation = typename Choice<kTransposed, cute::SM75_U16x8_LDSM_T,
                                    cute::SM75_U32x4_LDSM_N>::Type;
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Chunk>::copy(
      *reinterpret_cast<Chunk*>(probe.first + threadIdx.x),
      *reinterpret_cast<Chunk*>(row), present);
  cute::cp_async_wait<0>();
  __syncthreads();
  Operation::copy(*reinterpret_cast<Chunk*>(row), m.at[0], m.at[1], m.at[2], m.at[3]);
#else
  ptx::copy_async(row, probe.first + threadIdx.x, present);
  ptx::wait_for_copies();
  __syncthreads();
  kTransposed ? ptx::load_matrices_transposed(m.at, row)
              : ptx::load_matrices(m.at, row);
#endif
  store(probe.result + threadIdx.x, m);
}

__global__ void mma_float16(Probe probe) { probe_mma<float16>(probe); }
__global__ void mma_bfloat16(Probe probe) { probe_mma<bfloat16>(probe); }
__global__ void load_plain(Probe probe) { probe_load<false>(probe); }
__global__ void load_transposed(Probe probe) { probe_load<true>(probe); }
