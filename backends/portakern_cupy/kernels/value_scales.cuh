// The scales of 8-bit values. They go on the weights, so the values stay exact.
#pragma once

#include "cache.cuh"
#include "fragment.cuh"

// A weight times a scale may be far outside float16. So there each row of weights, and
// of their sums, is counted in a unit that follows the largest such product so far.
template <class Tiles, Access kAccess>
class ValueScales {
  using S = Acc<typename Tiles::Element>;
  static constexpr bool kHasUnits =
      kAccess == kScaled && kSame<typename Tiles::Element, float16>;

 public:
  // What the softmax must rescale when a row's maximum moves.
  template <class Sums>
  DEVICE auto& rescaled(Sums& sums) {
    if constexpr (kHasUnits) {
      return units_;
    } else {
      return sums;
    }
  }

  template <class Weights, class Values, class Sums>
  DEVICE void apply(Weights& weights, const Values& values, Sums& sums) {
    if constexpr (kAccess == kScaled) {
      weights.for_each(
          [&](int, int c, S& x) { x *= values.scales[weights.column(c)]; });
    }
    if constexpr (kHasUnits) {
#pragma unroll
      for (int r = 0; r < Weights::kLaneRows; ++r) {
        S largest = 0, &unit = units_.at[r][0];
#pragma unroll
        for (S x : weights.at[r]) largest = max(largest, fabs(x));
        if (__any_sync(kAllLanes, largest > unit * kMostUnits))
          raise_unit(unit, max_lanes(largest, kQuad), sums.at[r]);
        const S per_unit = 1 / max(unit, kLeastUnit);
#pragma unroll
        for (S& x : weights.at[r]) x *= per_unit;
      }
    }
  }

  template <class Sums>
  DEVICE void finish(Sums& sums) const {
    if constexpr (kHasUnits) {
      sums.for_each([&](int r, int, S& x) { x *= units_.at[r][0]; });
    }
  }

 private:
  // Near the top of float16, which leaves 27 binades for smaller products.
  static constexpr S kMostUnits = 1 << 15, kFreshUnits = 1 << 13;
  static constexpr S kLeastUnit = 2e-38;  // Its reciprocal is finite.

  template <class Row>
  static DEVICE void raise_unit(S& unit, S largest, Row& sums) {
    if (largest <= unit * kMostUnits) return;
    const S raised = max(largest / kFreshUnits, kLeastUnit), correction = unit / raised;
#pragma unroll
    for (S& x : sums) x *= correction;
    unit = raised;
  }

  Fragment<S, Tiles::kWarpRows, kQuad> units_;  // the same in a row's four lanes
};
