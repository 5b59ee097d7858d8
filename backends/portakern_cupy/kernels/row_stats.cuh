// Each query's lse, delta and key range, for the backward kernels.
#pragma once

#include "key_range.cuh"

// In whole 16-byte chunks, so that it streams in beside the tiles.
template <class S>
struct alignas(16) RowStats {
  S lse, delta;
  Span keys;
};

// Where one head's RowStats lie. They are in a workspace, so the stride is small.
struct alignas(16) HeadStats {
  char* origin;
  int stride;

  static DEVICE HeadStats of(const Tensor& row_stats, int batch, int head) {
    return {row_stats.row(batch, head, 0), int(row_stats.seq_stride)};
  }
  DEVICE Row row(int token) const { return {origin + int64(token) * stride, true}; }
};

// A weight is exp((logit - shift) - lse). A query's shift is zero unless the dq kernel
// has refined its lse; see refinement.cuh.
struct Refinement {
  Tensor shifts;
  Tensor flags;  // an int for each batch row: whether it has any other shift

  template <class S, class RowAt>
  DEVICE S shift(RowAt row_at, int r) const {
    const Row row = row_at(shifts, r);
    return row.present ? load<S>(row.address) : 0;
  }

  DEVICE int& flag(int batch) const {
    return *reinterpret_cast<int*>(flags.row(batch, 0, 0));
  }
};

// Starts an asynchronous copy. An absent query gets zeros, and so sees no key.
template <int kRows, class S, class RowAt>
DEVICE void fetch_row_stats(RowStats<S>* row_stats, const Tensor& source,
                            RowAt row_at) {
  if (threadIdx.x >= kRows) return;
  const Row row = row_at(source, threadIdx.x);
  char* target = reinterpret_cast<char*>(row_stats + threadIdx.x);
#pragma unroll
  for (int offset = 0; offset < sizeof(RowStats<S>); offset += 16) {
    ptx::copy_async(target + offset, row.address + offset, row.present);
  }
}
