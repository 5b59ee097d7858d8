// Float32 sums that stay accurate at any length.
#pragma once

#include "fragment.cuh"

// Rounding errors grow with the root of a sum's length. So after each segment of this
// many terms, a fragment is added to a second sum and starts again from zero.
constexpr int kSegmentTerms = 4096;

struct NoRescale {
  DEVICE float operator()(int) const { return 1; }
};

// The second sum lives in the destination, as registers and shared memory are full.
// Each lane keeps its own elements there, so no barrier is needed. Halves and float64
// sums need none of this: they are rounded more coarsely, or summed more finely.
template <class Tiles>
class LongSum {
 public:
  // Counts a tile of terms, and says whether that ends a segment.
  DEVICE bool step() { return kNeeded && ++steps_ % kSegmentSteps == 0; }
  DEVICE bool has_segments() const { return kNeeded && steps_ >= kSegmentSteps; }

  // Moves `sums` into the second sum, whose row r is first multiplied by rescale(r).
  template <class Sums, class To, class Rescale = NoRescale>
  DEVICE void save(Sums& sums, const To& to, Rescale rescale = {}) const {
    for_each(sums, to, [&](int r, float& sum, float& saved) {
      saved = steps_ == kSegmentSteps ? sum : saved * rescale(r) + sum;
      sum = 0;
    });
  }

  // Adds the second sum back. Call it after the last step, if has_segments().
  template <class Sums, class To, class Rescale = NoRescale>
  DEVICE void restore(Sums& sums, const To& to, Rescale rescale = {}) const {
    for_each(sums, to,
             [&](int r, float& sum, float saved) { sum += saved * rescale(r); });
  }

 private:
  static constexpr bool kNeeded = kSame<typename Tiles::Element, float>;
  static constexpr unsigned kSegmentSteps = kSegmentTerms / Tiles::kStep;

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
        char* saved = row.address + first * stride;
#pragma unroll
        for (int c = 0; c < Sums::kLaneColumns; ++c) {
          const int offset = Sums::column_offset(c);
          if (offset >= columns) break;
          body(r, sums.at[r][c], *reinterpret_cast<float*>(saved + offset * stride));
        }
      }
    }
  }

  unsigned steps_ = 0;
};
