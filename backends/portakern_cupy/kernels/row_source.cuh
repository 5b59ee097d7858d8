// The short way to fill the tiles that a main loop streams, where all their rows exist.
#pragma once

#include "key_range.cuh"
#include "tile.cuh"

// The rows of one head from tokens.start on.
struct TokenRows {
  int batch, head;
  Span tokens;

  DEVICE int head_at(int) const { return head; }
  DEVICE int token_at(int r) const { return tokens.start + r; }
  DEVICE Row operator()(const Tensor& tensor, int r) const {
    return {tensor.row(batch, head, tokens.start) + r * tensor.seq_stride,
            r < tokens.stop - tokens.start};
  }
};

// What stays the same for a thread from one tile of a head to the next.
template <int kThreads, class TileType>
struct alignas(16) RowSource {
  using Mine = Share<kThreads, TileType>;

  const char* origin;  // of the thread's first chunk, in token 0
  int stride;
  int columns;  // that exist from there on

  static DEVICE bool serves(const Tensor& tensor, int dim) {
    return can_copy<TileType>(tensor, dim) &&
           tensor.seq_stride == int(tensor.seq_stride);
  }

  static DEVICE RowSource of(const Tensor& tensor, int batch, int head,
                             int first_column, int dim) {
    const int column = first_column + Mine::column(0);
    return {tensor.row(batch, head, 0) + column * tensor.dim_stride,
            int(tensor.seq_stride), dim - column};
  }

  // Like `load_tile`, for the tokens from `first` on.
  DEVICE void fill(TileType& tile, int first) const {
    const char* source = origin + int64(first + Mine::row(0)) * stride;
    constexpr unsigned kPitch = sizeof(tile.at[0]);
    char* target = reinterpret_cast<char*>(&tile) +
                   (Mine::row(0) * kPitch + threadIdx.x % Mine::kAcross * 16);
#pragma unroll
    for (int i = 0; i < Mine::kRowCount; ++i) {
      if (!Mine::has_row(i)) break;
      source = ptx::opaque(source);
#pragma unroll
      for (int j = 0; j < Mine::kRunCount; ++j) {
        const int chunks = j * Mine::kAcross;
        ptx::copy_async(target + 16 * chunks, source + 16 * chunks,
                        chunks * TileType::kChunk < columns);
      }
      source += int64(stride) * Mine::kDown, target += kPitch * Mine::kDown;
    }
  }
};

template <class Tiles>
using KeyTile = Tile<typename Tiles::Element, Tiles::kStep, Tiles::kWidth>;
template <class Tiles>
using ValueTile = Tile<typename Tiles::Element, Tiles::kStep, Tiles::kValueWidth>;

// Fills double buffers from the same tokens of two tensors: k and v, or q and dout.
//
// With the registers full, the compiler would work out each RowSource again in every
// step. So they are kept in the margins of the first buffers, which costs no shared
// memory. Threads that take the same columns share one.
template <class Tiles>
struct Sources {
  using Left = RowSource<Tiles::kThreads, KeyTile<Tiles>>;
  using Right = RowSource<Tiles::kThreads, ValueTile<Tiles>>;

  KeyTile<Tiles>* left;
  ValueTile<Tiles>* right;

  // All threads call it, with a barrier between this and any `fill`.
  DEVICE void set(const Tensor& left_tensor, int left_column,
                  const Tensor& right_tensor, int right_column, int batch, int head,
                  const Shape& shape, bool wanted = true) const {
    if (threadIdx.x >= kSourceRows) return;
    if (threadIdx.x < Left::Mine::kAcross)
      own<Left>(*left) =
          Left::of(left_tensor, batch, head, left_column, shape.head_dim);
    if (threadIdx.x < Right::Mine::kAcross)
      own<Right>(*right) =
          Right::of(right_tensor, batch, head, right_column, shape.value_dim);
    const bool usable = wanted && Left::serves(left_tensor, shape.head_dim) &&
                        Right::serves(right_tensor, shape.value_dim);
    if (threadIdx.x == 0) fewest_rows() = usable ? Tiles::kStep : kLongest;
  }

  // Starts filling a stage of both if it can, and says whether it did.
  DEVICE bool fill(int stage, const TokenRows& rows) const {
    if (rows.tokens.stop - rows.tokens.start < fewest_rows()) return false;
    // Read in place, these would be read again after each copy.
    const Left left_source = own<Left>(*left);
    const Right right_source = own<Right>(*right);
    left_source.fill(left[stage], rows.tokens.start);
    right_source.fill(right[stage], rows.tokens.start);
    return true;
  }

  // Gathered rows have no stride.
  template <class RowAt>
  DEVICE bool fill(int, const RowAt&) const {
    return false;
  }

  // A place for the caller to keep one more source.
  template <class Source>
  DEVICE Source& spare() const {
    return right->template margin<Source>(kSourceRows);
  }

 private:
  static constexpr int kSourceRows = 8;

  template <class Source, class TileType>
  static DEVICE Source& own(TileType& tile) {
    static_assert(Source::Mine::kAcross <= kSourceRows &&
                  kSourceRows < TileType::kRows);
    return tile.template margin<Source>(threadIdx.x % Source::Mine::kAcross);
  }

  // That `fill` takes: a tile's, or more than any array has.
  DEVICE int& fewest_rows() const { return left->template margin<int>(kSourceRows); }
};
