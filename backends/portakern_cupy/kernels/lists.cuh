// The lists of keys in a sparse call. Nothing else reads its indices.
#pragma once

#include "key_range.cuh"

// The sizes are those of the contract's lists.py. A single key is a block of one.
struct Lists {
  static constexpr int kUnused = -1;

  Tensor indices;
  int slots, q_block, k_block, key_blocks;

  DEVICE const char* row(int batch, int kv_head, int list) const {
    return indices.row(batch, kv_head, list);
  }

  // The block in a slot of a row: kUnused, or `key_blocks` if it is past the keys.
  DEVICE int block_in(const char* row, int slot) const {
    const int64 index = read_integer(indices, row + slot * indices.dim_stride);
    return clamp(index, kUnused, key_blocks);
  }

  // One of the tiles that a block of keys is cut into. It may pass the last key.
  DEVICE Span tile_of(int block, int tile, int tile_keys) const {
    const int start = block * k_block + tile * tile_keys;
    return {start, min(start + tile_keys, (block + 1) * k_block)};
  }
};
