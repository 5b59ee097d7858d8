// A block's resident queries and the keys they see, for the forward and dq kernels.
#pragma once

#include "row_source.cuh"
#include "scoring.cuh"

// All query heads of one key head, token by token: row = token * group + head in group.
// They share every tile of keys, and in decode they fill one tile together.
struct QueryRows {
  int batch, kv_head, group;
  Span rows;

  DEVICE bool has(int r) const { return rows.start + r < rows.stop; }
  DEVICE int token(int r) const { return unsigned(rows.start + r) / unsigned(group); }
  DEVICE int head(int r) const {
    return kv_head * group + unsigned(rows.start + r) % unsigned(group);
  }
  DEVICE Row operator()(const Tensor& tensor, int r) const {
    return {tensor.row(batch, head(r), token(r)), has(r)};
  }
};

// The keys in the ranges of a block's queries.
template <class Tiles, Variant kVariant>
class RangedKeys {
 public:
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  static constexpr bool kMayDrop = kVariant == kTraining;
  static constexpr bool kScaleIsPending = kVariant == kPlain;

  struct Shared {
    Span keys_of_row[Tiles::kRows];
    GapFilter<Tiles> gaps;
  };

  // All threads call it.
  DEVICE RangedKeys(const Scoring& scoring, const QueryRows& queries, Shared& shared)
      : scoring_(scoring), queries_(queries), shared_(shared) {
    const int r = threadIdx.x;
    if (r < Tiles::kRows) {
      shared.keys_of_row[r] =
          queries.has(r) ? scoring.keys.keys_of(queries.batch, queries.token(r))
                         : nothing();
    }
    __syncthreads();
    Span some = nothing(), all = {0, kLongest};
    for (int r = lane_id(); r < Tiles::kRows && queries.has(r); r += kWarpSize) {
      some = some.join(shared.keys_of_row[r]);
      all = all.intersect(shared.keys_of_row[r]);
    }
    seen_by_some_ = join_lanes(some);
    seen_by_all_ = intersect_lanes(all);
  }

  DEVICE Span span() const { return seen_by_some_; }
  DEVICE S pending_scale() const { return ::pending_scale<kVariant, S>(scoring_); }
  DEVICE S dropout_factor() const {
    return ::dropout_factor<kVariant, S>(scoring_.dropout);
  }
  DEVICE TokenRows rows(Span keys) const {
    return {queries_.batch, queries_.kv_head, keys};
  }
  DEVICE int key_in(int position) const { return position; }

  // Where the first tile of `keys` starts that the mask does not hide: past them, if
  // there is none. All lanes call it.
  DEVICE int skip(Span keys) const {
    if constexpr (kVariant != kPlain) {
      const int rows = min(Tiles::kRows, queries_.rows.stop - queries_.rows.start);
      const Span tokens = {queries_.token(0), queries_.token(rows - 1) + 1};
      keys.start = cells_.skip(scoring_.mask_cells, queries_.batch, queries_.kv_head,
                               tokens, keys);
    }
    return keys.start;
  }

  // Whether some logit in the tile of keys from `first` on may be hidden.
  DEVICE bool is_edge(int first) const {
    return scoring_.has_pairs<kVariant>() ||
           !seen_by_all_.covers({first, first + Tiles::kStep});
  }

  // Turns products into logits, and makes `next_operand` safe to be weighted by them.
  template <class TileType, class OnDerivative, class Holes = NoHoles>
  DEVICE void score(Logits& logits, int first, TileType& next_operand,
                    OnDerivative on_derivative, Holes holes = {}) const {
    ::score<kVariant, kQueryRows>(
        logits, scoring_, coordinates(first, holes), is_edge(first) || holes.any,
        on_derivative, [&] { shared_.gaps.clear_unseen(logits, next_operand); });
  }

  DEVICE KeptWeights<kVariant, kQueryRows, Logits> kept(int first) const {
    return {scoring_.dropout, coordinates(first, NoHoles())};
  }

 protected:
  // A tile that must end before its rows' ranges do gives its `stop`.
  template <class Holes, class... Stop>
  DEVICE auto coordinates(int first, Holes holes, Stop... stop) const {
    return [this, first, holes, stop...](int r, int c) -> Coordinates {
      const int lane_first = first + Logits::column(0);
      const int row = Logits::row(r), offset = Logits::column_offset(c);
      // Shifting the range once for each row leaves a constant to compare with.
      Span keys = shared_.keys_of_row[row];
      ((keys.stop = min(keys.stop, stop)), ...);
      const Span offsets = {keys.start - lane_first, keys.stop - lane_first};
      const bool in_range = offsets.has(offset) && !holes.has(Logits::column(c));
      return {queries_.batch, queries_.head(row), queries_.token(row),
              lane_first + offset, in_range};
    };
  }

  const Scoring& scoring_;
  const QueryRows& queries_;
  Shared& shared_;
  Span seen_by_some_, seen_by_all_;
  mutable CellWalk<kQueryRows, Tiles::kStep> cells_;
};
