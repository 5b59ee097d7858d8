// What the kernels that find the gradient of the logits share.
#pragma once

#include "row_stats.cuh"
#include "scoring.cuh"

struct BackwardInputs {
  Tensor q, k, v, dout, row_stats;
  Refinement refinement;
  Scoring scoring;
  Shape shape;
};

struct BackwardJob {
  BackwardInputs inputs;
  Tensor lse;
  Tensor spans;  // from find_query_spans, if there are range arrays
  Tensor dq, dk, dv;
  int row_tiles;
  int slices;  // blocks that share the gradients' columns
  int splits;  // blocks that share a group's heads, with a batch row of dk and dv each
};

// The columns of a gradient that a block owns, and of the tiles it needs for them.
template <class Tiles, int kTileWidth>
struct Slice {
  static constexpr int kWidth = kTileWidth / Tiles::kCuts;
  int index;

  DEVICE int first() const { return index * kWidth; }
  DEVICE int first_of_tile() const {
    return Tiles::kWide ? index / Tiles::kCuts * kTileWidth : 0;
  }
  DEVICE int first_in_tile() const { return index % Tiles::kCuts * kWidth; }
};

// A row with no visible logit gets zeros, even if 0 * NaN has reached its sums.
template <class Sums, class S>
DEVICE void finish_gradient(Sums& sums, S scale, unsigned live_rows) {
  live_rows = or_lanes(live_rows, kQuad);
  sums.for_each([&](int r, int, S& x) { x = live_rows >> r & 1 ? x * scale : 0; });
}

// If a query may be refined, takes the shifts from the logits. Returns the scale that
// they still need. A shift of zero changes no bit of the weights.
template <class Logits, class S, class ShiftAt>
DEVICE S subtract_shifts(Logits& logits, S pending_scale, bool refined,
                         ShiftAt shift_at) {
  if (refined) {
    logits.for_each([&](int r, int c, S& x) {
      x = rounded_product(x, pending_scale) - shift_at(r, c);
    });
  }
  return refined ? S(1) : pending_scale;
}

// Turns logits into weights, and dout . v - delta into the gradient of the logits.
// Sets a bit of `live_rows` for each of the lane's rows that has a visible logit.
template <class Logits, class S, class LseAt>
DEVICE void differentiate(Logits& logits, Logits& dlogits, S pending_scale, bool edge,
                          unsigned& live_rows, LseAt lse_at) {
  const auto weight = [&](int r, int c, S x) {
    return natural_exp(rounded_product(x, pending_scale) - lse_at(r, c));
  };
  if (!edge) {
    logits.for_each([&](int r, int c, S& x) {
      x = weight(r, c, x);
      dlogits.at[r][c] *= x;
    });
    live_rows = ~0u;
    return;
  }
  bool live[Logits::kLaneRows] = {};
  logits.for_each([&](int r, int c, S& x) {
    const bool hidden = is_hidden(x);
    const S if_visible = weight(r, c, x);
    x = hidden ? 0 : if_visible;
    dlogits.at[r][c] = hidden ? 0 : dlogits.at[r][c] * x;
    live[r] |= !hidden;
  });
#pragma unroll
  for (int r = 0; r < Logits::kLaneRows; ++r) live_rows |= unsigned(live[r]) << r;
}
