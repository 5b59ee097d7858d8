// What the gradient kernels need to know of a query.
#pragma once

#include "key_range.cuh"

// In whole 16-byte chunks, so that it streams in beside the tiles.
template <class S>
struct alignas(16) QueryFacts {
  S lse, delta;
  Span keys;
};

// Starts copying facts like a tile. A query that is not present then sees no key.
template <int kRows, class S, class RowAt>
DEVICE void fetch_facts(QueryFacts<S>* facts, const Tensor& source, RowAt row_at) {
  if (threadIdx.x >= kRows) return;
  const Row row = row_at(source, threadIdx.x);
  char* target = reinterpret_cast<char*>(facts + threadIdx.x);
#pragma unroll
  for (int offset = 0; offset < sizeof(QueryFacts<S>); offset += 16) {
    ptx::copy_async(target + offset, row.address + offset, row.present);
  }
}
