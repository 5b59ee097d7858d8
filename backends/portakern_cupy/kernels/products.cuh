// The two tile products, each on tensor cores (half tiles) and on FMA units.
#pragma once

#include "fragment.cuh"

// A lane's address for loading the 16 x 16 block at (row, column) as four matrices, the
// left two first. Masks of the thread's index take the fewest instructions.
template <class TileType>
DEVICE const char* down_then_across(const TileType& tile, int row, int column) {
  constexpr unsigned kPitch = sizeof(tile.at[0]);
  return reinterpret_cast<const char*>(&tile.at[row][column]) +
         ((threadIdx.x & 15) * kPitch + (threadIdx.x & 16));
}

// A warp's kRows rows of a resident tile, as the left operand of a product. The speed
// of mma.sync is bound by shared-memory reads, so kHold reads the rows only once.
template <class TileType, int kRows, bool kHold>
class LeftRows {
 public:
  DEVICE explicit LeftRows(const TileType& tile) : tile_(tile) {
    if constexpr (kHold) {
#pragma unroll
      for (int n = 0; n < kRows / 16 * kDepth; ++n)
        read(held_[n], n / kDepth, n % kDepth);
    }
  }

  // The 16 x 16 block (m, k) in the layout of mma's first operand.
  DEVICE void block(unsigned (&a)[4], int m, int k) const {
    if constexpr (kHold) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = held_[m * kDepth + k][i];
    } else {
      read(a, m, k);
    }
  }

  DEVICE const TileType& tile() const { return tile_; }

 private:
  static constexpr int kDepth = TileType::kWidth / 16;

  DEVICE void read(unsigned (&a)[4], int m, int k) const {
    ptx::load_matrices(a, down_then_across(tile_, warp_id() * kRows + 16 * m, 16 * k));
  }

  const TileType& tile_;
  unsigned held_[kHold ? kRows / 16 * kDepth : 1][4];
};

namespace tensor_cores {

// Adds a b to the 16 x 16 block (m, n) of c.
template <class T, class C>
DEVICE void multiply_block(C& c, int m, int n, const unsigned (&a)[4],
                           const unsigned (&b)[4]) {
  auto &top = c.at[2 * m], &bottom = c.at[2 * m + 1];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = 4 * n + 2 * half;
    ptx::mma(T(), top[i], top[i + 1], bottom[i], bottom[i + 1], a, b[2 * half],
             b[2 * half + 1]);
  }
}

template <class C, class Left, class TileType>
DEVICE void add_row_products(C& c, const Left& left, const TileType& right) {
  constexpr int kBlocks = C::kLaneRows / 2;
  const int lane = lane_id();
#pragma unroll
  for (int k = 0; k < TileType::kWidth / 16; ++k) {
    unsigned a[kBlocks][4], b[4];
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) left.block(a[m], m, k);
#pragma unroll
    for (int n = 0; n < TileType::kRows / 16; ++n) {
      ptx::load_matrices(
          b, &right.at[16 * n + lane % 8 + lane / 16 * 8][16 * k + lane / 8 % 2 * 8]);
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        multiply_block<typename TileType::Element>(c, m, n, a[m], b);
      }
    }
  }
}

template <class C, class Weights, class TileType>
DEVICE void add_weighted_rows(C& c, const Weights& weights, const TileType& right,
                              int first_column) {
  using T = typename TileType::Element;
  constexpr int kBlocks = C::kLaneRows / 2;
#pragma unroll
  for (int k = 0; k < TileType::kRows / 16; ++k) {
    // Two neighbouring accumulators already have the layout of mma's first operand.
    unsigned a[kBlocks][4], b[4];
#pragma unroll
    for (int i = 0; i < kBlocks * 4; ++i) {
      const float* pair = &weights.at[i / 4 * 2 + i % 2][4 * k + i % 4 / 2 * 2];
      a[i / 4][i % 4] = pack<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (int n = 0; n < C::kLaneColumns / 4; ++n) {
      ptx::load_matrices_transposed(
          b, down_then_across(right, 16 * k, first_column + 16 * n));
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) multiply_block<T>(c, m, n, a[m], b);
    }
  }
}

}  // namespace tensor_cores

namespace fma_units {

template <class C, class Left, class TileType>
DEVICE void add_row_products(C& c, const Left& left, const TileType& right) {
  constexpr int kChunk = TileType::kChunk;
  using Chunk = Run<typename TileType::Element, kChunk>;
#pragma unroll 2
  for (int k = 0; k < TileType::kWidth; k += kChunk) {
    Chunk a[C::kLaneRows];
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r)
      a[r] = load<Chunk>(&left.tile().at[c.row(r)][k]);
#pragma unroll
    for (int n = 0; n < C::kLaneColumns; ++n) {
      const Chunk b = load<Chunk>(&right.at[c.column(n)][k]);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
#pragma unroll
        for (int r = 0; r < C::kLaneRows; ++r) c.at[r][n] += a[r].at[i] * b.at[i];
      }
    }
  }
}

// Each lane of a quad in turn broadcasts its weights to the other three.
template <class C, class Weights, class TileType>
DEVICE void add_weighted_rows(C& c, const Weights& weights, const TileType& right,
                              int first_column) {
  using S = typename TileType::Element;
#pragma unroll 1
  for (int owner = 0; owner < kQuad; ++owner) {
#pragma unroll
    for (int k = 0; k < Weights::kLaneColumns; ++k) {
      S a[C::kLaneRows];
#pragma unroll
      for (int r = 0; r < C::kLaneRows; ++r) {
        a[r] = __shfl_sync(kAllLanes, weights.at[r][k], owner, kQuad);
      }
      const S* row =
          &right.at[Weights::column_offset(k) + 2 * owner][first_column + c.column(0)];
#pragma unroll
      for (int n = 0; n < C::kLaneColumns; n += 2) {
        const auto b = load<Run<S, 2>>(row + 4 * n);
#pragma unroll
        for (int r = 0; r < C::kLaneRows; ++r) {
          c.at[r][n] += a[r] * b.at[0];
          c.at[r][n + 1] += a[r] * b.at[1];
        }
      }
    }
  }
}

}  // namespace fma_units

// c += left transpose(right)
template <class C, class Left, class TileType>
DEVICE void add_row_products(C& c, const Left& left, const TileType& right) {
  if constexpr (kIsHalf<typename TileType::Element>) {
    tensor_cores::add_row_products(c, left, right);
  } else {
    fma_units::add_row_products(c, left, right);
  }
}

// c += weights right[:, first_column:]
template <class C, class Weights, class TileType>
DEVICE void add_weighted_rows(C& c, const Weights& weights, const TileType& right,
                              int first_column = 0) {
  if constexpr (kIsHalf<typename TileType::Element>) {
    tensor_cores::add_weighted_rows(c, weights, right, first_column);
  } else {
    fma_units::add_weighted_rows(c, weights, right, first_column);
  }
}

// Completes row products for heads wider than the tiles, which hold only the kWidth
// columns from `held_column` on. The others pass through here, without overlap.
template <class Tiles, bool kWide = Tiles::kWide>
struct Overflow {
  static constexpr int kWidth = 32;

  Tile<typename Tiles::Element, Tiles::kRows, kWidth> left_tile;
  Tile<typename Tiles::Element, Tiles::kStep, kWidth> right_tile;

  template <class C, class Left, class LeftAt, class Right, class RightAt>
  DEVICE void add(C& c, const Left& left, LeftAt left_at, const Right& right,
                  RightAt right_at, int held_column, int dim) {
    static_assert(Tiles::kWidth == Tiles::kValueWidth);
#pragma unroll 1
    for (int column = 0; column < dim; column += kWidth) {
      if (column >= held_column && column < held_column + Tiles::kWidth) continue;
      load_tile<Tiles::kThreads>(left_tile, left, column, dim, left_at);
      load_tile<Tiles::kThreads>(right_tile, right, column, dim, right_at);
      await_tiles();
      const LeftRows<decltype(left_tile), Tiles::kWarpRows, false> rows(left_tile);
      add_row_products(c, rows, right_tile);
      __syncthreads();
    }
  }
};

template <class Tiles>
struct Overflow<Tiles, false> {
  template <class... Arguments>
  DEVICE void add(const Arguments&...) {}
};
