// The lists turned inside out: for each block of keys, the slots that name it.
#pragma once

#include "lists.cuh"

// A slot, as `list * slots + slot`, and the block of keys in it.
struct alignas(8) Listing {
  int key_block, entry;
};

// The listings that one worker adds up: all of a block's, or one piece of them.
struct Duty {
  static constexpr int kWhole = -1;

  int key_block;  // negative if there is nothing to do
  Span listings;
  int piece;
};

// A block that very many slots name is crowded, and several workers share it. Each
// multiple of `piece_length` among its listings then starts a piece, whose sums go to
// the pieces' own rows. sum_pieces adds them up.
struct Listings {
  Tensor sorted;  // Listings, by block and then by entry
  Tensor starts;  // of each block's in `sorted`, and the end of the last
  Tensor dk_pieces, dv_pieces;
  int piece_length, pieces;

  DEVICE Listing at(int batch, int kv_head, int i) const {
    return load<Listing>(sorted.row(batch, kv_head, i));
  }

  DEVICE Span of_block(int batch, int kv_head, int block) const {
    return {load<int>(starts.row(batch, kv_head, block)),
            load<int>(starts.row(batch, kv_head, block + 1))};
  }

  // It is empty unless these listings crowd their block.
  DEVICE Span pieces_of(Span listings) const {
    const int first = ceil_div(listings.start, piece_length);
    const int stop = ceil_div(listings.stop, piece_length);
    return stop - first > 1 ? Span{first, stop} : Span{0, 0};
  }

  // There is a worker for each piece, and after them one for each block.
  DEVICE Duty duty_of(int batch, int kv_head, int worker, int key_blocks) const {
    const Duty idle = {-1, {0, 0}, Duty::kWhole};
    const bool whole = worker >= pieces;
    const int first = whole ? 0 : worker * piece_length;
    const int block = whole ? worker - pieces : at(batch, kv_head, first).key_block;
    if (block == key_blocks) return idle;
    const Span all = of_block(batch, kv_head, block), shared_by = pieces_of(all);
    if (shared_by.empty() != whole) return idle;
    if (whole) return {block, all, Duty::kWhole};
    const int start = worker == shared_by.start ? all.start : first;
    return {block, {start, min(first + piece_length, all.stop)}, worker};
  }
};
