// Which rows of queries each block takes in a packed call. packing.cu works it out.
#pragma once

#include "key_range.cuh"

// The plan of one batch row. It is followed by `tiles + 1` ascending row numbers.
struct TilePlan {
  int tiles;
  int splits;  // blocks that share each tile's keys

  static DEVICE TilePlan& of(const Tensor& plans, int64 batch) {
    return *reinterpret_cast<TilePlan*>(plans.row(batch, 0, 0));
  }
  DEVICE int* bounds() { return reinterpret_cast<int*>(this + 1); }
};
