// The online softmax.
#pragma once

#include "fragment.cuh"

// Finishes a row whose weights exp(logit - peak) add up to `total`.
template <class S>
struct Normaliser {
  S factor, lse;
  bool empty;

  DEVICE Normaliser(S peak, S total, S sink) : empty(total == 0) {
    S top = max(peak, sink);
    if (top == -infinity<S>()) top = 0;
    const S fade = natural_exp(peak - top);
    const S denominator = total * fade + natural_exp(sink - top);
    factor = fade / denominator;
    lse = top + log(denominator);
  }

  // An empty row gets zeros even if it has picked up another row's NaN.
  DEVICE S operator()(S weighted_sum) const {
    return empty ? 0 : weighted_sum * factor;
  }
};

template <class S>
DEVICE S sink_of(const Tensor& sinks, int head) {
  return sinks.data ? load<S>(sinks.row(0, head, 0)) : -infinity<S>();
}

// Logits come as x, meaning unit * x for a positive unit.
template <class S, int kLaneRows>
class OnlineSoftmax {
 public:
  DEVICE explicit OnlineSoftmax(S unit) : unit_(unit) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      peak_[r] = -infinity<S>(), total_[r] = 0, aside_[r] = 0, fading_[r] = 1;
    }
  }

  // Turns a tile of logits into weights, and brings `sums` to the same reference.
  template <class Logits, class Sums>
  DEVICE void step(Logits& logits, Sums& sums) {
    const S rate = unit_ * S(kLog2E);
    S top[kLaneRows];
    bool outgrown = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = logits.at[r][0];
#pragma unroll
      for (int c = 1; c < Logits::kLaneColumns; ++c)
        top[r] = max(top[r], logits.at[r][c]);
      outgrown |= (top[r] - peak_[r]) * rate > kHeadroom;
    }
    if (__any_sync(kAllLanes, outgrown)) raise_peaks(top, rate, sums);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const S base = peak_[r] == -infinity<S>() ? 0 : peak_[r];
      S tile_total = 0;
#pragma unroll
      for (int c = 0; c < Logits::kLaneColumns; ++c) {
        // Subtract first: a fused x * rate - base * rate is far from 0 at a large peak.
        logits.at[r][c] = exp2((logits.at[r][c] - base) * rate);
        tile_total += logits.at[r][c];
      }
      total_[r] += tile_total;
    }
  }

  // For a LongSum. What it set aside has missed this much of the rescaling since.
  DEVICE auto fading() const {
    return [this](int r) { return fading_[r]; };
  }

  // The totals are long sums too.
  DEVICE void set_aside() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      aside_[r] = aside_[r] * fading_[r] + total_[r], total_[r] = 0, fading_[r] = 1;
    }
  }

  DEVICE void take_back() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) total_[r] += aside_[r] * fading_[r];
  }

  DEVICE Normaliser<S> finish(int r, S sink) const {
    return {rounded_product(peak_[r], unit_), sum_lanes(total_[r], kQuad), sink};
  }

 private:
  // A row's reference moves only when a weight would pass 2^kHeadroom, which float16
  // holds easily. Most tiles then need neither shuffles nor a rescaling of the sums.
  static constexpr int kHeadroom = 6;

  template <class Sums>
  DEVICE void raise_peaks(const S (&lane_top)[kLaneRows], S rate, Sums& sums) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const S top = max_lanes(lane_top[r], kQuad), rise = (top - peak_[r]) * rate;
      const S fade = rise > kHeadroom ? exp2(-rise) : S(1);
      if (rise > kHeadroom) peak_[r] = top;
      total_[r] *= fade, fading_[r] *= fade;
#pragma unroll
      for (int c = 0; c < Sums::kLaneColumns; ++c) sums.at[r][c] *= fade;
    }
  }

  S unit_;
  S peak_[kLaneRows];   // the same in a row's four lanes
  S total_[kLaneRows];  // over this lane's columns only
  S aside_[kLaneRows], fading_[kLaneRows];
};
