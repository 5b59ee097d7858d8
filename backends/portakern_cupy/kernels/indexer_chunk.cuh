// What the indexer's two kernels share.
#pragma once

#include "key_range.cuh"

// A score's bits. Arithmetic makes only quiet NaNs, which leaves a signalling one to
// stand for a key that has no page.
template <class S>
struct ScoreBits {
  using Type = typename Choice<kSame<S, float>, unsigned, uint64>::Type;
  static constexpr Type kInfinity = kSame<S, float> ? 0x7f800000 : 0x7ff0000000000000;
  static constexpr Type kHole = kInfinity + 1;
};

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
