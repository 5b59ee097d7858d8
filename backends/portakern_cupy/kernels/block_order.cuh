// Which tile of which head a block takes. A GPU starts blocks about in their order.
#pragma once

#include "tensor.cuh"

// Two waves of the largest tiles on an H100. Larger gangs end hardly more evenly, and
// have more heads in the L2 cache at once.
constexpr int kGangBlocks = 512;

// Blocks that read the same head are neighbours, so that they meet in the L2 cache. But
// if their lengths are `uneven`, the last head's longest would then start late and end
// alone. So heads go in gangs, and all of a gang's tiles of one rank precede the next.
// Splits read different rows, and count as heads.
struct BlockPlace {
  int slice;
  int rank;  // of its tile; the caller gives the longest tile rank 0
  int split, kv_head, batch;

  DEVICE BlockPlace(const Shape& shape, int slices, int tiles, int splits,
                    bool uneven) {
    unsigned index = blockIdx.x;
    slice = peel(index, slices);
    const unsigned heads = shape.batch * shape.kv_heads * splits;
    unsigned gang = uneven ? (kGangBlocks - 1u) / (tiles * slices) + 1 : 1;
    // The heads left over go first, because it is the last gang that must be full.
    unsigned head = heads % gang;
    if (index < head * tiles) {
      gang = head, head = 0;
    } else {
      index -= head * tiles;
    }
    head += peel(index, gang);
    rank = peel(index, tiles);
    head += index * gang;
    split = peel(head, splits);
    kv_head = peel(head, shape.kv_heads);
    batch = head;
  }
};
