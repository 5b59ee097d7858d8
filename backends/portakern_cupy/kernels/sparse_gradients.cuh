// What the backward kernels of sparse attention share, on tiles and by teams.
#pragma once

#include "gradients.cuh"
#include "listings.cuh"

struct SparseBackwardJob {
  BackwardJob backward;
  Lists lists;
  Listings listings;
  Tensor dlogits;  // for each listed pair, if dbias is wanted

  // Where a worker puts the gradients of a key.
  DEVICE const Tensor& dk_of(const Duty& duty) const {
    return duty.piece == Duty::kWhole ? backward.dk : listings.dk_pieces;
  }
  DEVICE const Tensor& dv_of(const Duty& duty) const {
    return duty.piece == Duty::kWhole ? backward.dv : listings.dv_pieces;
  }
  DEVICE int row_of(const Duty& duty, int key) const {
    const int moved = duty.piece == Duty::kWhole ? 0 : duty.piece - duty.key_block;
    return key + moved * lists.k_block;
  }

  // Each listing stands for all the rows that share its list, token by token. This
  // finds one of a duty's rows, with its slot for a key. It may be past the last query.
  DEVICE Coordinates query_of(const Duty& duty, int batch, int kv_head,
                              unsigned row) const {
    const Shape& shape = backward.inputs.shape;
    const int head = kv_head * shape.group + peel(row, shape.group);
    const int offset = peel(row, lists.q_block), i = duty.listings.start + row;
    if (i >= duty.listings.stop) return {batch, head, 0, 0, false};
    unsigned list = listings.at(batch, kv_head, i).entry;
    const int slot = peel(list, lists.slots), token = list * lists.q_block + offset;
    return {batch, head, token, slot, token < shape.q_len};
  }

  DEVICE int count_rows(const Duty& duty) const {
    const int group = backward.inputs.shape.group;
    return (duty.listings.stop - duty.listings.start) * lists.q_block * group;
  }
};
