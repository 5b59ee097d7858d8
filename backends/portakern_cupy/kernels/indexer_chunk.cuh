// What the indexer's two kernels share.
#pragma once

#include "key_range.cuh"

// The part of the problem that is in the workspace.
struct IndexerChunk {
  Tensor scores;  // (batch row and key head, 1, query, key), counted from the firsts
  KeyRange keys;
  int64 first_pair;  // batch * kv_heads + kv_head
  int kv_heads, first_query, queries, first_key;

  template <class S>
  DEVICE S* scores_of(int pair, int query) const {
    return reinterpret_cast<S*>(scores.row(pair, 0, query - first_query)) - first_key;
  }
};
