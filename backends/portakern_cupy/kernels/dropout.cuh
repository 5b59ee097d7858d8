// Which weights dropout keeps. The contract's dropout.py gives the rule.
#pragma once

#include "logits.cuh"

constexpr int kPhiloxRounds = 10, kDraws = 8;
constexpr unsigned kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
constexpr unsigned kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;

struct Dropout {
  Tensor batch_rows, seeds;  // Without batch_rows nothing is dropped.
  int64 seed, first_head, first_query, first_key;
  double factor;  // of the weights that are kept
  int threshold;
};

// The draws of one head of one batch row.
class Philox {
 public:
  DEVICE Philox(const Dropout& dropout, int batch, int head)
      : head_(unsigned(dropout.first_head + head)), threshold_(dropout.threshold) {
    const Tensor &rows = dropout.batch_rows, &seeds = dropout.seeds;
    batch_row_ = unsigned(read_integer(rows, rows.row(batch, 0, 0)));
    const char* seed = seeds.row(batch, 0, 0);
    seed_ = !seeds.data             ? uint64(dropout.seed)
            : seeds.dtype == kInt32 ? load<unsigned>(seed)
                                    : load<uint64>(seed);
  }

  // Bit i says whether the query keeps key kDraws * group + i.
  DEVICE unsigned kept(unsigned query, unsigned group) const {
    unsigned words[4] = {group, query, head_, batch_row_};
    unsigned key0 = unsigned(seed_), key1 = unsigned(seed_ >> 32);
#pragma unroll
    for (int round = 0; round < kPhiloxRounds; ++round) {
      const uint64 first = uint64(words[0]) * kMultiplier0;
      const uint64 second = uint64(words[2]) * kMultiplier1;
      words[0] = unsigned(second >> 32) ^ words[1] ^ key0, words[1] = unsigned(second);
      words[2] = unsigned(first >> 32) ^ words[3] ^ key1, words[3] = unsigned(first);
      key0 += kKeyStep0, key1 += kKeyStep1;
    }
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kDraws; ++i) {
      if ((words[i / 2] >> i % 2 * 16 & 0xffff) >= threshold_) bits |= 1 << i;
    }
    return bits;
  }

 private:
  uint64 seed_;
  unsigned head_, batch_row_, threshold_;
};

// A bit for each of a lane's elements of a tile of weights.
//
// A square of 16 queries by 16 keys takes 32 calls of Philox, one from each lane. A
// lane packs its call for square n into byte n of a word, and shuffles deal the bits
// out. Afterwards byte n holds the lane's own eight elements of that square.
template <Variant kVariant, Orientation kRows, class Logits>
class KeptWeights {
 public:
  using S = typename Logits::Element;

  // All lanes call it.
  template <class CoordinatesAt>
  DEVICE KeptWeights(const Dropout& dropout, CoordinatesAt coordinates)
      : dropout_(dropout) {
    if constexpr (kVariant == kTraining) {
      static_assert(Logits::kLaneRows == 2 && kSquares <= 4);
      if (is_active()) bits_ = deal(draw(coordinates));
    }
  }

  // Leaves the factor to the sums, because a weight times it may not fit float16.
  DEVICE void zero_dropped(Logits& weights) const {
    if (is_active())
      weights.for_each([&](int r, int c, S& x) { x = has(r, c) ? x : 0; });
  }

  DEVICE void apply_to_gradients(Logits& dweights) const {
    if (!is_active()) return;
    const S factor = S(dropout_.factor);
    dweights.for_each(
        [&](int r, int c, S& x) { x = has(r, c) ? rounded_product(x, factor) : 0; });
  }

 private:
  static constexpr int kSquares = Logits::kLaneColumns / 4;
  static constexpr unsigned kEachByte = 0x01010101;

  DEVICE bool is_active() const {
    return kVariant == kTraining && dropout_.batch_rows.data;
  }

  DEVICE bool has(int r, int c) const {
    return bits_ >> (c / 4 * 8 + c / 2 % 2 * 4 + r * 2 + c % 2) & 1;
  }

  template <class CoordinatesAt>
  DEVICE unsigned draw(CoordinatesAt coordinates) const {
    // The lanes that hold a query's eight keys draw for a different such run each.
    const int quad = lane_id() / kQuad, member = lane_id() % kQuad;
    const Coordinates at = kRows == kQueryRows
                               ? coordinates(member % 2, member / 2 * 2)
                               : coordinates(quad / 2 % 2, quad / 4 * 2 + quad % 2);
    const int64 key =
        dropout_.first_key + at.key - (kRows == kQueryRows ? 2 * member : quad);
    const unsigned query = unsigned(dropout_.first_query + at.query);
    const unsigned group = unsigned(uint64(key) / kDraws), skew = key & (kDraws - 1);
    const Philox philox(dropout_, at.batch, at.head);
    const auto squares_from = [&](int first, unsigned group) {
      unsigned bytes = 0;
#pragma unroll 2
      for (int n = first; n < kSquares; ++n) {
        bytes |= (kRows == kQueryRows ? philox.kept(query, group + 2 * n)
                                      : philox.kept(query + 16 * n, group))
                 << 8 * n;
      }
      return bytes;
    };
    const unsigned bytes = squares_from(0, group);
    if (skew == 0) return bytes;

    // The tile starts inside a group, so each run ends in the following one. Along a
    // row, a neighbour has drawn all of those but the last.
    unsigned following =
        squares_from(kRows == kQueryRows ? kSquares - 1 : 0, group + 1);
    if constexpr (kRows == kQueryRows) {
      const unsigned neighbours = __shfl_xor_sync(kAllLanes, bytes, 2);
      following = member < 2 ? neighbours : neighbours >> 8 | following;
    }
    const unsigned low = (0xff >> skew) * kEachByte;
    return (bytes >> skew & low) | (following << (kDraws - skew) & ~low);
  }

  static DEVICE unsigned deal(unsigned bytes) {
    const int quad = lane_id() / kQuad, member = lane_id() % kQuad;
    unsigned bits = 0;
    if constexpr (kRows == kQueryRows) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const unsigned drawn = __shfl_sync(kAllLanes, bytes, i, kQuad);
        bits |= (drawn >> 2 * member & 3 * kEachByte) << 2 * i;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWarpSize / kQuad; ++i) {
        const unsigned drawn = __shfl_sync(kAllLanes, bytes, i * kQuad + member);
        bits |= (drawn >> quad & kEachByte) << i;
      }
    }
    return bits;
  }

  const Dropout& dropout_;
  unsigned bits_ = 0;
};

// What sums of weights still need after `zero_dropped`.
template <Variant kVariant, class S>
DEVICE S dropout_factor(const Dropout& dropout) {
  return kVariant == kTraining && dropout.batch_rows.data ? S(dropout.factor) : S(1);
}
