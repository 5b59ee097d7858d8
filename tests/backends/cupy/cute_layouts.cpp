// Prints NVIDIA's own statement of which lane holds which element, a table on each
// line.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

template <class Layout>
void print_table(const char* name, const char* part, Layout layout, int unit = 1) {
  std::printf("%s.%s", name, part);
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(layout); value += unit) {
      std::printf(" %d", int(layout(lane, value)) / unit);
    }
  }
  std::printf("\n");
}

template <class Operation>
void print_mma(const char* name) {
  using Traits = cute::MMA_Traits<Operation>;
  print_table(name, "a", typename Traits::ALayout{});
  print_table(name, "b", typename Traits::BLayout{});
  print_table(name, "c", typename Traits::CLayout{});
}

// These layouts count bits.
template <class Operation>
void print_copy(const char* name) {
  using Traits = cute::Copy_Traits<Operation>;
  print_table(name, "source", typename Traits::SrcLayout{}, 16);
  print_table(name, "target", typename Traits::DstLayout{}, 16);
}

int main() {
  print_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("float16");
  print_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("bfloat16");
  print_copy<cute::SM75_U32x4_LDSM_N>("plain");
  print_copy<cute::SM75_U16x8_LDSM_T>("transposed");
}
