// Float32 sums that stay accurate at any length.
#pragma once

#include "fragment.cuh"

// Rounding errors grow with the root of a sum's length. So after each leg of this many
// terms, a fragment is added to a second sum and starts again from zero.
constexpr int kLegTerms = 4096;

struct NoFading {
  DEVICE float operator()(int) const { return 1; }
};

// The second sum lives in the destination, as registers and shared memory are full.
// Each lane keeps its own elements there, so no barrier is needed. Halves and float64
// sums need none of this: they are rounded more coarsely, or summed more finely.
template <class Tiles>
class LongSum {
 public:
  // Counts a tile of terms, and says whether that ends a leg.
  DEVICE bool step() { return kNeeded && ++steps_ % kLegSteps == 0; }
  DEVICE bool has_legs() const { return kNeeded && steps_ >= kLegSteps; }

  // What was set aside before is first multiplied by fading(r) in the lane's row r.
  template <class Sums, class To, class Fading = NoFading>
  DEVICE void set_aside(Sums& sums, const To& to, Fading fading = {}) const {
    for_each(sums, to, [&](int r, float& sum, float& aside) {
      aside = steps_ == kLegSteps ? sum : aside * fading(r) + sum;
      sum = 0;
    });
  }

  // For after the last step, if there have been legs.
  template <class Sums, class To, class Fading = NoFading>
  DEVICE void take_back(Sums& sums, const To& to, Fading fading = {}) const {
    for_each(sums, to,
             [&](int r, float& sum, float aside) { sum += aside * fading(r); });
  }

 private:
  static constexpr bool kNeeded = kSame<typename Tiles::Element, float>;
  static constexpr unsigned kLegSteps = kLegTerms / Tiles::kStep;

  template <class Sums, class To, class Body>
  static DEVICE void for_each(Sums& sums, const To& to, Body body) {
    if constexpr (kNeeded) {
      if (to.tensor.dtype != kFloat32 && to.tensor.dtype != kFloat64) return;
      const int first = to.first_column + Sums::column(0);
      const int64 stride = to.tensor.dim_stride;
#pragma unroll
      for (int r = 0; r < Sums::kLaneRows; ++r) {
        const Row row = to.row(Sums::row(r));
        const int columns = row.present ? to.dim - first : 0;
        char* aside = row.address + first * stride;
#pragma unroll
        for (int c = 0; c < Sums::kLaneColumns; ++c) {
          const int offset = Sums::column_offset(c);
          if (offset >= columns) break;
          body(r, sums.at[r][c], *reinterpret_cast<float*>(aside + offset * stride));
        }
      }
    }
  }

  unsigned steps_ = 0;
};
