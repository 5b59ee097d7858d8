// From q . k to logits. A hidden key's logit is minus infinity, whatever the key holds.
#pragma once

#include "fragment.cuh"
#include "key_range.cuh"

struct Scoring {
  Tensor mask;
  KeyRange keys;
  double scale, softcap;  // no cap is zero
};

template <class S>
DEVICE bool is_hidden(S logit) {
  return logit == -infinity<S>();
}

// Which logit an element of a fragment is, as indices into the call's own arrays. A row
// of a fragment has one batch and head.
struct Coordinates {
  int batch, head, query, key;
  bool in_range;  // The key is in the query's range, and neither is padding.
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

template <class T>
constexpr double kLowest = kSame<T, float16>    ? -65504.0
                           : kSame<T, bfloat16> ? -3.3895313892515355e38
                           : kSame<T, float32>  ? -3.4028234663852886e38
                                                : -1.7976931348623157e308;

// Reads the mask only where the logit is not hidden yet. Hiding whatever is out of
// range first therefore keeps the reads inside the mask.
template <class Logits, class CoordinatesAt>
DEVICE void apply_mask(Logits& logits, const Tensor& mask, CoordinatesAt coordinates) {
  using S = typename Logits::Element;
  // Distances from a row's first element are constants, which saves multiplications.
  const auto entry_at = [&](int r, int c) {
    const Coordinates first = coordinates(r, 0), at = coordinates(r, c);
    const char* base =
        mask.row(first.batch, first.head, first.query) + first.key * mask.dim_stride;
    return base + (at.query - first.query) * mask.seq_stride +
           (at.key - first.key) * mask.dim_stride;
  };
  if (mask.dtype == kBool) {
    logits.for_each([&](int r, int c, S& x) {
      const char* entry = entry_at(r, c);
      const bool attends = !is_hidden(x) && load<unsigned char>(entry);
      x = attends ? x : -infinity<S>();
    });
    return;
  }
  with_float_type(mask.dtype, [&](auto stored) {
    using T = decltype(stored);
    logits.for_each([&](int r, int c, S& x) {
      const char* entry = entry_at(r, c);
      const Acc<T> bias = is_hidden(x) ? -infinity<Acc<T>>() : Acc<T>(load<T>(entry));
      x = bias <= Acc<T>(kLowest<T>) ? -infinity<S>() : x + S(bias);
    });
  });
}

// Turns a tile of q . k into logits. Every attention kernel scores through this.
//
// coordinates(r, c) says which logit logits.at[r][c] is. `edge` may be false only if
// all are in range and there is no mask. on_derivative(r, c, derivative) is given the
// softcap's derivative, if there is a cap. on_gaps() runs last, if the tile needs a
// GapFilter; testing that again in the caller makes the largest tiles spill.
//
// kModified is for calls with a mask, a cap, or a scale that is not plainly positive.
// Other calls save a multiplication: their exp applies the scale, see pending_scale.
template <bool kModified, class Logits, class CoordinatesAt, class OnDerivative,
          class OnGaps>
DEVICE void score(Logits& logits, const Scoring& scoring, CoordinatesAt coordinates,
                  bool edge, OnDerivative on_derivative, OnGaps on_gaps) {
  using S = typename Logits::Element;
  if constexpr (kModified) scale_and_cap(logits, scoring, on_derivative);
  if (!edge) return;
  logits.for_each([&](int r, int c, S& x) {
    if (!coordinates(r, c).in_range) x = -infinity<S>();
  });
  const bool masked = kModified && scoring.mask.data;
  if (masked) apply_mask(logits, scoring.mask, coordinates);
  // Then a key hidden from all of a block's queries can lie between visible ones.
  if (masked || scoring.keys.has_arrays()) on_gaps();
}

// The factor that the results of `score` still need.
template <bool kModified, class S>
DEVICE S pending_scale(const Scoring& scoring) {
  return kModified ? S(1) : S(scoring.scale);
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
