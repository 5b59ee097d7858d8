// What is added to logits: a mask, a bias and ALiBi.
#pragma once

#include "key_range.cuh"
#include "logits.cuh"

template <class T>
constexpr double kLowest = kSame<T, float16>    ? -65504.0
                           : kSame<T, bfloat16> ? -3.3895313892515355e38
                           : kSame<T, float32>  ? -3.4028234663852886e38
                                                : -1.7976931348623157e308;

// Narrows a number, and keeps it finite if it is.
template <class S, class Wide>
DEVICE S saturate(Wide x) {
  if constexpr (sizeof(Wide) > sizeof(S)) {
    const S narrow = S(x);
    if (fabs(narrow) == infinity<S>() && fabs(x) < infinity<Wide>())
      return x < 0 ? S(kLowest<S>) : -S(kLowest<S>);
  }
  return S(x);
}

template <class S>
DEVICE S read_bias(const Tensor& bias, Coordinates at) {
  const char* entry = bias.row(at.batch, at.head, at.query) + at.key * bias.dim_stride;
  if (bias.dtype == kFloat64) return saturate<S>(load<double>(entry));
  return read_float<S>(bias, entry);
}

// Applies a mask or a bias. A mask's lowest value hides a key, and a bias's does not.
//
// Reads only where the logit is not hidden yet. Hiding whatever is out of range first
// therefore keeps the reads inside the array.
template <class Logits, class CoordinatesAt>
DEVICE void add_pairs(Logits& logits, const Tensor& pairs, bool is_mask,
                      CoordinatesAt coordinates) {
  using S = typename Logits::Element;
  // Distances from a row's first element are constants, which saves multiplications.
  const auto entry_at = [&](int r, int c) {
    const Coordinates first = coordinates(r, 0), at = coordinates(r, c);
    const char* base =
        pairs.row(first.batch, first.head, first.query) + first.key * pairs.dim_stride;
    return base + (at.query - first.query) * pairs.seq_stride +
           (at.key - first.key) * pairs.dim_stride;
  };
  if (pairs.dtype == kBool) {
    logits.for_each([&](int r, int c, S& x) {
      const char* entry = entry_at(r, c);
      const bool attends = !is_hidden(x) && load<unsigned char>(entry);
      x = attends ? x : -infinity<S>();
    });
    return;
  }
  with_float_type(pairs.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Acc<T> hides = is_mask ? Acc<T>(kLowest<T>) : -infinity<Acc<T>>();
    logits.for_each([&](int r, int c, S& x) {
      const char* entry = entry_at(r, c);
      const Acc<T> term = is_hidden(x) ? -infinity<Acc<T>>() : Acc<T>(load<T>(entry));
      x = term <= hides ? -infinity<S>() : x + (is_mask ? S(term) : saturate<S>(term));
    });
  });
}

struct Alibi {
  Tensor slopes;
  int last_query;  // Later ones are padding, and have no offset to read.
};

// Subtracts slope * |p - j|. No bit of that depends on where the tile lies, since all
// kernels must find the same logits.
template <Orientation kRows, class Logits, class CoordinatesAt>
DEVICE void subtract_distances(Logits& logits, const Alibi& alibi, const KeyRange& keys,
                               CoordinatesAt coordinates) {
  using S = typename Logits::Element;
  constexpr bool kByRow = kRows == kQueryRows;
  constexpr int kQueries = kByRow ? Logits::kLaneRows : Logits::kLaneColumns;
  constexpr int kKeys = kByRow ? Logits::kLaneColumns : Logits::kLaneRows;
#pragma unroll
  for (int i = 0; i < kQueries; ++i) {
    const Coordinates first = kByRow ? coordinates(i, 0) : coordinates(0, i);
    const S slope = load<S>(alibi.slopes.row(0, first.head, 0));
    // The way from p to any key passes `near`, from where 32 bits are enough.
    const int64 p = keys.position_of(first.batch, min(first.query, alibi.last_query));
    const int near = clamp(p, 0, kLongest);
    const S beyond = fabs(S(p - near));
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      const int r = kByRow ? i : j, c = kByRow ? j : i;
      const S distance = fabs(S(near - coordinates(r, c).key)) + beyond;
      logits.at[r][c] -= rounded_product(slope, distance);
    }
  }
}
