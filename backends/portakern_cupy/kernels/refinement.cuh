// Recovers a softmax's sum where lse is too large to hold it. The contract's lse.py
// gives the rule. A refined query gets its row_max as shift and log(row_sum) as lse.
#pragma once

#include "gradients.cuh"
#include "queries.cuh"

constexpr double kCoarse = 128;

template <class S>
constexpr double kAgreement = kSame<S, float> ? 0x1p-23 : 0x1p-52;

template <class S>
DEVICE bool is_coarse(S lse) {
  return fabs(lse) > S(kCoarse) && fabs(lse) < infinity<S>();
}

template <class S>
struct Refined {
  S lse, shift;
  bool agrees;  // with the given lse, which otherwise stands
};

template <class S>
DEVICE Refined<S> refine_lse(S given, S row_max, S row_sum) {
  const S log_sum = log(row_sum), gap = fabs(row_max + log_sum - given);
  const bool agrees = is_coarse(given) && gap <= fabs(given) * S(kAgreement<S>);
  return {agrees ? log_sum : given, agrees ? row_max : 0, agrees};
}

// The numbers of the dq kernel's queries, in shared memory. All threads call each
// function, with a barrier after `fetch` and `refine`, and between two `add`s.
template <class Tiles>
class ResidentStats {
 public:
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;

  struct alignas(16) Stats {
    S lse, delta;  // While refining, lse is the maximum so far.
    union {
      S shift;
      double row_sum;  // while refining; wide, to be accurate at any length
    };
  };

  // The stats of a fragment's row r.
  DEVICE Stats& of(int r) { return rows_[Logits::row(r)]; }

  // `lse` is the caller's. Another block may have refined the one in row_stats already.
  DEVICE void fetch(const Tensor& lse, const Tensor& row_stats,
                    const QueryRows& queries) {
    const int r = threadIdx.x;
    Stats stats = {};
    if (r < Tiles::kRows && queries.has(r)) {
      stats.lse = load<S>(queries(lse, r).address);
      stats.delta =
          reinterpret_cast<RowStats<S>*>(queries(row_stats, r).address)->delta;
    }
    if (r < Tiles::kRows) store(rows_ + r, stats);
    const bool coarse = __any_sync(kAllLanes, is_coarse(stats.lse));
    if (lane_id() == 0) coarse_in_warp_[warp_id()] = coarse;
  }

  DEVICE bool any_coarse() const {
    return __any_sync(kAllLanes, coarse_in_warp_[lane_id() % Tiles::kWarps]);
  }

  // Takes a tile of logits into each row's softmax, rounded as `differentiate` does.
  DEVICE void add(Logits& logits, S pending_scale, bool is_first) {
    logits.for_each([&](int, int, S& x) { x = rounded_product(x, pending_scale); });
#pragma unroll
    for (int r = 0; r < Logits::kLaneRows; ++r) {
      const S old_max = is_first ? -infinity<S>() : of(r).lse;
      S row_max = old_max, tile_sum = 0;
#pragma unroll
      for (const S x : logits.at[r]) row_max = max(row_max, x);
      row_max = max_lanes(row_max, kQuad);
      const S base = is_hidden(row_max) ? 0 : row_max;
#pragma unroll
      for (const S x : logits.at[r]) tile_sum += natural_exp(x - base);
      tile_sum = sum_lanes(tile_sum, kQuad);
      __syncwarp();
      if (lane_id() % kQuad == 0) {
        const double old_sum = is_first ? 0 : of(r).row_sum;
        of(r).row_sum = old_sum * natural_exp(old_max - base) + tile_sum;
        of(r).lse = row_max;
      }
    }
  }

  // After the last tile. One of the blocks that share the queries tells later kernels.
  DEVICE void refine(const Tensor& lse, const BackwardInputs& in,
                     const QueryRows& queries, bool tells) {
#pragma unroll 1
    for (int r = 0; r < Logits::kLaneRows && lane_id() % kQuad == 0; ++r) {
      const int row = Logits::row(r);
      const S given = queries.has(row) ? load<S>(queries(lse, row).address) : 0;
      const auto [log_sum, row_max, agrees] =
          refine_lse(given, of(r).lse, S(of(r).row_sum));
      of(r).lse = log_sum, of(r).shift = row_max;
      if (!agrees || !tells) continue;
      reinterpret_cast<RowStats<S>*>(queries(in.row_stats, row).address)->lse = log_sum;
      store(queries(in.refinement.shifts, row).address, row_max);
      in.refinement.flag(queries.batch) = true;
    }
  }

 private:
  Stats rows_[Tiles::kRows];
  bool coarse_in_warp_[Tiles::kWarps];
};
