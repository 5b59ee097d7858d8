// The keys in a list, for the forward and dq kernels. Resident rows share one list.
#pragma once

#include "lists.cuh"
#include "queries.cuh"

// The rows of one tile, when each list's rows have tiles of their own. The last list
// may be short, and leave a tile none.
template <int kRows>
DEVICE QueryRows rows_of_list(const Lists& lists, const Shape& shape, int batch,
                              int kv_head, unsigned row_tile) {
  const int rows = lists.q_block * shape.group;
  const int first = peel(row_tile, ceil_div(rows, kRows)) * kRows;
  const int start = row_tile * rows;
  const int stop = min(start + rows, shape.q_len * shape.group);
  return {batch, kv_head, shape.group, {start + first, stop}};
}

// What the two ways through a list share. Both count positions along the list where
// RangedKeys counts keys, and read no key that is out of every row's range.
template <class Tiles, Variant kVariant>
class KeysOfList : public RangedKeys<Tiles, kVariant> {
  using Ranged = RangedKeys<Tiles, kVariant>;

 public:
  // All threads call it.
  DEVICE KeysOfList(const Scoring& scoring, const Lists& lists,
                    const QueryRows& queries, typename Ranged::Shared& shared)
      : Ranged(scoring, queries, shared),
        lists_(lists),
        list_(lists.row(queries.batch, queries.kv_head,
                        queries.token(0) / lists.q_block)) {}

 protected:
  DEVICE int block_in(int slot) const {
    return slot < lists_.slots ? lists_.block_in(list_, slot) : Lists::kUnused;
  }

  const Lists& lists_;
  const char* list_;
};

// Single keys and small blocks: a tile gathers its rows from several slots.
template <class Tiles, Variant kVariant>
class GatheredKeys : public KeysOfList<Tiles, kVariant> {
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  static constexpr int kPastTheKeys = kLongest;

 public:
  using KeysOfList<Tiles, kVariant>::KeysOfList;

  DEVICE Span span() const { return {0, this->lists_.slots * this->lists_.k_block}; }
  DEVICE int skip(Span positions) const { return positions.start; }
  DEVICE bool is_edge(int) const { return true; }

  DEVICE int key_in(unsigned position) const {
    const int k_block = this->lists_.k_block;
    const int offset = k_block == 1 ? 0 : peel(position, k_block);
    const int block = this->block_in(position), key = block * k_block + offset;
    if (block == this->lists_.key_blocks) return kPastTheKeys;
    return this->seen_by_some_.has(key) ? key : -1;
  }

  DEVICE auto rows(Span positions) const {
    return [this, positions](const Tensor& tensor, int r) {
      const int key = key_in(positions.start + r);
      const bool present = unsigned(key) < kPastTheKeys;
      const QueryRows& queries = this->queries_;
      return Row{tensor.row(queries.batch, queries.kv_head, present ? key : 0),
                 present};
    };
  }

  template <class TileType, class OnDerivative, class Holes = NoHoles>
  DEVICE void score(Logits& logits, int first, TileType& next_operand, OnDerivative,
                    Holes holes = {}) const {
    const Scoring& scoring = this->scoring_;
    int keys[Logits::kLaneColumns];
#pragma unroll
    for (int c = 0; c < Logits::kLaneColumns; ++c)
      keys[c] = key_in(first + Logits::column(c));
    // The last axis of a bias counts slots.
    const auto coordinates = [&](int r, int c) -> Coordinates {
      const QueryRows& queries = this->queries_;
      const int row = Logits::row(r), column = Logits::column(c);
      const Span range = this->shared_.keys_of_row[row];
      return {queries.batch, queries.head(row), queries.token(row), first + column,
              range.has(keys[c]) && !holes.has(column)};
    };
    score_listed<kVariant>(logits, scoring, coordinates, true);
    const bool biased = kVariant != kPlain && scoring.bias.data;
    if (biased) add_pairs(logits, scoring.bias, false, coordinates);
    if (biased || scoring.keys.has_arrays())
      this->shared_.gaps.clear_unseen(logits, next_operand);
    logits.for_each([&](int, int c, S& x) {
      if (keys[c] == kPastTheKeys) x = not_a_number<S>();
    });
  }
};

// Large blocks: a tile is a run of one block's keys, loaded and masked as a dense one.
template <class Tiles, Variant kVariant>
class BlockedKeys : public KeysOfList<Tiles, kVariant> {
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  static constexpr int kStep = Tiles::kStep;

 public:
  using KeysOfList<Tiles, kVariant>::KeysOfList;

  DEVICE Span span() const { return {0, this->lists_.slots * block_tiles() * kStep}; }

  // Passes unused slots, and tiles that are out of range. Each lane looks at one tile.
  DEVICE int skip(Span positions) const {
    for (int first = positions.start; first < positions.stop;
         first += kWarpSize * kStep) {
      const Piece piece = piece_at(first + lane_id() * kStep);
      const bool needed = piece.past_the_keys || !piece.keys.empty();
      if (const unsigned lanes = __ballot_sync(kAllLanes, needed))
        return first + (__ffs(lanes) - 1) * kStep;
    }
    return positions.stop;
  }

  DEVICE bool is_edge(int first) const { return is_edge(piece_at(first).keys); }

  DEVICE int key_in(unsigned position) const {
    const Span keys = piece_at(position).keys;
    const int key = keys.start + position % kStep;
    return key < keys.stop ? key : -1;
  }

  DEVICE TokenRows rows(Span positions) const {
    return {this->queries_.batch, this->queries_.kv_head,
            positions.empty() ? Span{0, 0} : piece_at(positions.start).keys};
  }

  template <class TileType, class OnDerivative, class Holes = NoHoles>
  DEVICE void score(Logits& logits, int first, TileType& next_operand, OnDerivative,
                    Holes holes = {}) const {
    const Piece piece = piece_at(first);
    const bool edge = is_edge(piece.keys) || holes.any;
    score_listed<kVariant>(logits, this->scoring_,
                           this->coordinates(piece.keys.start, holes, piece.keys.stop),
                           edge);
    if (!edge) return;
    if (this->scoring_.keys.has_arrays())
      this->shared_.gaps.clear_unseen(logits, next_operand);
    if (piece.past_the_keys)
      logits.for_each([](int, int, S& x) { x = not_a_number<S>(); });
  }

 private:
  struct Piece {
    Span keys;
    bool past_the_keys;
  };

  DEVICE int block_tiles() const { return ceil_div(this->lists_.k_block, kStep); }

  DEVICE Piece piece_at(unsigned position) const {
    unsigned slot = position / kStep;
    const int tile = peel(slot, block_tiles()), block = this->block_in(slot);
    const bool past_the_keys = block == this->lists_.key_blocks;
    if (block == Lists::kUnused || past_the_keys) return {{0, 0}, past_the_keys};
    return {this->lists_.tile_of(block, tile, kStep).intersect(this->seen_by_some_),
            false};
  }

  DEVICE bool is_edge(Span keys) const {
    return keys.stop - keys.start < kStep || !this->seen_by_all_.covers(keys);
  }
};

// How a kernel goes through a list; see `Walk` in tiling.py.
enum Walk { kGathered, kBlocked };

template <class Tiles, Variant kVariant, Walk kWalk>
using ListedKeys = typename Choice<kWalk == kBlocked, BlockedKeys<Tiles, kVariant>,
                                   GatheredKeys<Tiles, kVariant>>::Type;
