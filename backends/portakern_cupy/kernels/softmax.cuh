// The online softmax.
#pragma once

#include "fragment.cuh"

// A row's softmax over some of the keys. Unlike their lse, it keeps the sum however
// large the logits are.
template <class S>
struct alignas(2 * sizeof(S)) PartialSoftmax {
  S row_max, row_sum;  // the sum of exp(logit - row_max)

  // Moves row_max up, and returns what earlier weights must be multiplied by.
  DEVICE S raise(S logit) {
    const S correction = natural_exp(row_max - logit);
    row_max = logit, row_sum *= correction;
    return correction;
  }

  // Takes in a logit that is no higher than row_max, and returns its weight.
  DEVICE S add(S logit) {
    const S weight = natural_exp(logit - row_max);
    row_sum += weight;
    return weight;
  }
};

// Divides a row of the result by its softmax's denominator, and finds its lse.
template <class S>
struct Normaliser {
  S factor, lse;
  bool empty;

  DEVICE Normaliser(PartialSoftmax<S> keys, S sink) : empty(keys.row_sum == 0) {
    const auto [row_max, row_sum] = keys;
    S new_max = max(row_max, sink);
    if (new_max == -infinity<S>()) new_max = 0;
    const S correction = natural_exp(row_max - new_max);
    const S denominator = row_sum * correction + natural_exp(sink - new_max);
    factor = correction / denominator;
    lse = new_max + log(denominator);
  }

  // A row with no visible key gets zeros, even if 0 * NaN has reached its sum.
  DEVICE S operator()(S weighted_sum) const {
    return empty ? 0 : weighted_sum * factor;
  }
};

template <class S>
DEVICE S sink_of(const Tensor& sinks, int head) {
  return sinks.data ? load<S>(sinks.row(0, head, 0)) : -infinity<S>();
}

// The logits are its inputs times `scale`, which is positive. `row_max` is updated
// lazily, so it may be a little below the row's true maximum.
template <class S, int kLaneRows>
class OnlineSoftmax {
 public:
  DEVICE explicit OnlineSoftmax(S scale) : scale_(scale) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      row_max_[r] = -infinity<S>(), row_sum_[r] = 0, saved_sum_[r] = 0, rescale_[r] = 1;
    }
  }

  // Turns a tile of logits into weights, and rescales `sums` if row_max moves.
  template <class Logits, class Sums>
  DEVICE void step(Logits& logits, Sums& sums) {
    const S rate = scale_ * S(kLog2E);
    S lane_max[kLaneRows];
    bool outgrown = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      lane_max[r] = logits.at[r][0];
#pragma unroll
      for (int c = 1; c < Logits::kLaneColumns; ++c)
        lane_max[r] = max(lane_max[r], logits.at[r][c]);
      outgrown |= (lane_max[r] - row_max_[r]) * rate > kHeadroom;
    }
    if (__any_sync(kAllLanes, outgrown)) raise_row_max(lane_max, rate, sums);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const S base = row_max_[r] == -infinity<S>() ? 0 : row_max_[r];
      S tile_sum = 0;
#pragma unroll
      for (int c = 0; c < Logits::kLaneColumns; ++c) {
        // Subtract first: a fused x * rate - base * rate is inexact for a large base.
        logits.at[r][c] = exp2((logits.at[r][c] - base) * rate);
        tile_sum += logits.at[r][c];
      }
      row_sum_[r] += tile_sum;
    }
  }

  // The factor by which the sums have been rescaled since `save`, for a LongSum.
  DEVICE auto rescale() const {
    return [this](int r) { return rescale_[r]; };
  }

  // row_sum is added up in segments too.
  DEVICE void save() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      saved_sum_[r] = saved_sum_[r] * rescale_[r] + row_sum_[r], row_sum_[r] = 0,
      rescale_[r] = 1;
    }
  }

  DEVICE void restore() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) row_sum_[r] += saved_sum_[r] * rescale_[r];
  }

  DEVICE PartialSoftmax<S> finish(int r) const {
    return {rounded_product(row_max_[r], scale_), sum_lanes(row_sum_[r], kQuad)};
  }

 private:
  // row_max moves only when a weight would pass 2^kHeadroom, which float16 holds
  // easily. Most tiles then need neither shuffles nor a rescaling of the sums.
  static constexpr int kHeadroom = 6;

  template <class Sums>
  DEVICE void raise_row_max(const S (&lane_max)[kLaneRows], S rate, Sums& sums) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const S new_max = max_lanes(lane_max[r], kQuad),
              rise = (new_max - row_max_[r]) * rate;
      const S correction = rise > kHeadroom ? exp2(-rise) : S(1);
      if (rise > kHeadroom) row_max_[r] = new_max;
      row_sum_[r] *= correction, rescale_[r] *= correction;
#pragma unroll
      for (int c = 0; c < Sums::kLaneColumns; ++c) sums.at[r][c] *= correction;
    }
  }

  S scale_;
  S row_max_[kLaneRows];  // the same in a row's four lanes
  S row_sum_[kLaneRows];  // over this lane's columns only
  S saved_sum_[kLaneRows], rescale_[kLaneRows];
};
