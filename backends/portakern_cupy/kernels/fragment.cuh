// A warp's share of a matrix, in registers.
#pragma once

#include "tile.cuh"

// The layout is that of the tensor cores' accumulators, with or without them, so that
// everything between two products is written once. A row lives in four neighbouring
// lanes, a quad; each of them has two neighbouring columns in every eight.
template <class S, int kRows, int kColumns>
struct Fragment {
  using Element = S;
  static constexpr int kLaneRows = kRows / 8, kLaneColumns = kColumns / 4;

  S at[kLaneRows][kLaneColumns] = {};

  // Where at[r][c] lies in the block's matrix, whose rows the warps share in order.
  static DEVICE int row(int r) { return warp_id() * kRows + 8 * r + lane_id() / 4; }
  static DEVICE int column(int c) { return column_offset(c) + lane_id() % 4 * 2; }

  // From column(0) to column(c). It is the same in all lanes, and so a constant.
  static DEVICE int column_offset(int c) { return c / 2 * 8 + c % 2; }

  // Calls body(r, c, at[r][c]).
  template <class Body>
  DEVICE void for_each(Body body) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) body(r, c, at[r][c]);
    }
  }
};

constexpr int kQuad = 4;

// Where a block's fragments belong: the columns of a tensor from `first_column` on.
template <class RowAt>
struct Destination {
  const Tensor& tensor;
  int first_column, dim;
  RowAt row_at;

  DEVICE Row row(int r) const { return row_at(tensor, r); }
};

// Fragments pass through shared memory, eight rows of each warp at a time, to leave as
// 16-byte stores; so all threads must call this, and it destroys the tiles.
template <class Tiles, class S, int kColumns, class RowAt>
DEVICE void store_fragment(const Fragment<S, Tiles::kWarpRows, kColumns>& fragment,
                           const Destination<RowAt>& to) {
  struct Staging {
    alignas(16) S rows[Tiles::kThreads / kQuad][kColumns + 8];
  };
  S* staged = Tiles::template shared<Staging>().rows[threadIdx.x / kQuad];
  // A lane reads eight columns, four at a time. Odd rows hold the two fours swapped, so
  // that neighbouring rows read from different banks.
  const int swap = threadIdx.x / kQuad % 2 * 4;
  __syncthreads();
#pragma unroll
  for (int r = 0; r < fragment.kLaneRows; ++r) {
#pragma unroll
    for (int c = 0; c < fragment.kLaneColumns; c += 2) {
      store(staged + fragment.column_offset(c) + (fragment.column(0) ^ swap),
            Run<S, 2>{fragment.at[r][c], fragment.at[r][c + 1]});
    }
    __syncwarp();
    const Row row = to.row(fragment.row(r));
#pragma unroll 1
    for (int column = lane_id() % kQuad * 8; row.present && column < kColumns;
         column += kQuad * 8) {
      const auto low = load<Run<S, 4>>(staged + column + swap);
      const auto high = load<Run<S, 4>>(staged + column + (4 ^ swap));
      Run<S, 8> run;
#pragma unroll
      for (int i = 0; i < 4; ++i) run.at[i] = low.at[i], run.at[4 + i] = high.at[i];
      write_run(to.tensor, row.address, to.first_column + column, to.dim, run);
    }
    __syncwarp();
  }
}
