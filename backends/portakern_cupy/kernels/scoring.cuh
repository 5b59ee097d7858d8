// From q . k to logits. A hidden key's logit is minus infinity, whatever the key holds.
#pragma once

#include "addends.cuh"
#include "dropout.cuh"
#include "mask_cells.cuh"

struct Scoring {
  Tensor mask;
  KeyRange keys;
  double scale, softcap;  // no cap is zero
  Tensor bias;
  Alibi alibi;
  Dropout dropout;
  Tensor mask_cells;  // if tiles are to be skipped

  // Whether an array may hide any key from any query.
  template <Variant kVariant>
  DEVICE bool has_pairs() const {
    return (kVariant != kPlain && mask.data) || (kVariant == kTraining && bias.data);
  }
};

template <class Logits, class OnDerivative>
DEVICE void scale_and_cap(Logits& logits, const Scoring& scoring,
                          OnDerivative on_derivative) {
  using S = typename Logits::Element;
  const S scale = S(scoring.scale), cap = S(scoring.softcap);
  if (cap == 0) {
    logits.for_each([&](int, int, S& x) { x = rounded_product(x, scale); });
    return;
  }
  const S rate = scale / cap;
  logits.for_each([&](int r, int c, S& x) {
    const S squashed = tanh(x * rate);
    x = rounded_product(cap, squashed);
    on_derivative(r, c, 1 - squashed * squashed);
  });
}

template <class Logits, class CoordinatesAt>
DEVICE void hide_out_of_range(Logits& logits, CoordinatesAt coordinates) {
  using S = typename Logits::Element;
  logits.for_each([&](int r, int c, S& x) {
    if (!coordinates(r, c).in_range) x = -infinity<S>();
  });
}

// Turns a tile of q . k into logits. Every dense attention kernel scores through this.
//
// coordinates(r, c) says which logit logits.at[r][c] is. `edge` may be false only if
// all are in range and there is no mask or bias. on_derivative(r, c, derivative) is
// given the softcap's derivative, if there is a cap. on_gaps() runs once keys are
// hidden, if the tile needs a GapFilter; testing that again in the caller makes the
// largest tiles spill.
//
// kPlain saves a multiplication: its exp applies the scale, see pending_scale.
template <Variant kVariant, Orientation kRows, class Logits, class CoordinatesAt,
          class OnDerivative, class OnGaps>
DEVICE void score(Logits& logits, const Scoring& scoring, CoordinatesAt coordinates,
                  bool edge, OnDerivative on_derivative, OnGaps on_gaps) {
  using S = typename Logits::Element;
  if constexpr (kVariant != kPlain) scale_and_cap(logits, scoring, on_derivative);
  if (edge) {
    hide_out_of_range(logits, coordinates);
    if constexpr (kVariant != kPlain) {
      // One copy of the code for each dtype serves both arrays.
#pragma unroll 1
      for (int i = 0; i < (kVariant == kTraining ? 2 : 1); ++i) {
        const Tensor& pairs = i == 0 ? scoring.mask : scoring.bias;
        if (pairs.data) add_pairs(logits, pairs, i == 0, coordinates);
      }
    }
    // Then a key hidden from all of a block's queries can lie between visible ones.
    if (scoring.has_pairs<kVariant>() || scoring.keys.has_arrays()) on_gaps();
  }
  if constexpr (kVariant == kTraining) {
    if (scoring.alibi.slopes.data)
      subtract_distances<kRows>(logits, scoring.alibi, scoring.keys, coordinates);
  }
}

// The same for sparse attention, which has no cap or mask, and adds its own bias.
template <Variant kVariant, class Logits, class CoordinatesAt>
DEVICE void score_listed(Logits& logits, const Scoring& scoring,
                         CoordinatesAt coordinates, bool edge) {
  using S = typename Logits::Element;
  if constexpr (kVariant != kPlain) {
    logits.for_each([&](int, int, S& x) { x = rounded_product(x, S(scoring.scale)); });
  }
  if (edge) hide_out_of_range(logits, coordinates);
}

// The factor that the results of `score` still need.
template <Variant kVariant, class S>
DEVICE S pending_scale(const Scoring& scoring) {
  return kVariant == kPlain ? S(scoring.scale) : S(1);
}

// A weight of zero does not stop a NaN. So rows of a streamed tile whose column of
// logits is hidden throughout the block are zeroed before they enter a product.
template <class Tiles>
struct GapFilter {
  uint64 seen_by_warp[Tiles::kWarps];

  // All threads call it, at most once between two other barriers.
  template <class Logits, class... TileTypes>
  DEVICE void clear_unseen(Logits& logits, TileTypes&... tiles) {
    static_assert(Tiles::kStep <= 64);
    uint64 seen = 0;
    logits.for_each([&](int, int c, auto x) {
      if (!is_hidden(x)) seen |= uint64(1) << Logits::column_offset(c);
    });
    seen = or_lanes(seen << logits.column(0));
    if (lane_id() == 0) seen_by_warp[warp_id()] = seen;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < Tiles::kWarps; ++warp) seen |= seen_by_warp[warp];
    if (seen == ~uint64(0) >> (64 - Tiles::kStep)) return;
    (keep_rows<Tiles::kThreads>(tiles, seen), ...);
    __syncthreads();
  }
};
