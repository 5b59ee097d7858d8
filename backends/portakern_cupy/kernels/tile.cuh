// Tiles in shared memory, and how they are filled.
#pragma once

#include "tensor.cuh"

// The host's choice of sizes for one tiled kernel; see tiling.py. A block keeps kRows
// rows of one operand resident and streams kStep rows of the other past them.
template <class T, int kWarps_, int kWarpRows_, int kStep_, int kWidth_,
          int kValueWidth_, int kCuts_, bool kWide_, bool kHold_, int kSharedBytes>
struct Tiling {
  using Element = T;  // what tiles hold; half types select the tensor cores
  static constexpr int kWarps = kWarps_, kThreads = kWarps * kWarpSize;
  static constexpr int kWarpRows = kWarpRows_, kRows = kWarps * kWarpRows;
  static constexpr int kStep = kStep_;
  static constexpr int kWidth = kWidth_;            // columns of a q or k tile
  static constexpr int kValueWidth = kValueWidth_;  // of a v or dout tile
  static constexpr int kCuts = kCuts_;   // blocks that share a tile's gradient columns
  static constexpr bool kWide = kWide_;  // heads are wider than the tiles
  static constexpr bool kHold = kHold_;  // the resident rows stay in registers

  template <class Layout>
  static DEVICE Layout& shared() {
    static_assert(sizeof(Layout) <= kSharedBytes, "the host asks for too little");
    return *reinterpret_cast<Layout*>(ptx::held_shared_memory());
  }
};

// For launch bounds. Left to itself, ptxas spills to fit blocks on a multiprocessor
// that would find no shared memory there.
constexpr int kFewestBlocks = 1;

// Rows are padded to an odd number of 16-byte chunks. The same chunk of eight
// neighbouring rows then covers all 32 banks, and unlike with a swizzle every address
// is one register plus a constant.
template <class T, int kRows_, int kWidth_>
struct Tile {
  using Element = T;
  static constexpr int kRows = kRows_, kWidth = kWidth_;
  static constexpr int kChunk = 16 / sizeof(T);
  static_assert(kWidth % (4 * kChunk) == 0);

  alignas(16) T at[kRows][kWidth + kChunk];

  // The 16 bytes that pad a row, which neither fills nor products touch.
  template <class Note>
  DEVICE Note& margin(int row) {
    static_assert(sizeof(Note) <= 16);
    return *reinterpret_cast<Note*>(&at[row][kWidth]);
  }
};

// Shares out a tile among the block's threads in runs of kLength columns. Neighbouring
// threads take neighbouring runs, and each finds a row's address only once.
//
// Shared memory serves 16-byte accesses eight threads at a time. To cover all banks,
// these take eight chunks of a row, or four of two rows that lie four apart, or, in
// runs of two chunks, every other chunk of two neighbouring rows.
template <int kThreads, class TileType, int kLength = TileType::kChunk>
struct Share {
  static constexpr int kRuns = TileType::kWidth / kLength;
  static constexpr bool kSingleChunks = kLength == TileType::kChunk;
  static constexpr int kAcross = kSingleChunks && kRuns % 8 == 0 ? 8 : 4;
  static constexpr int kDown = kThreads / kAcross;
  static constexpr int kRowCount = (TileType::kRows + kDown - 1) / kDown;
  static constexpr int kRunCount = kRuns / kAcross;

  static DEVICE int nth_row(int n) {
    const bool four_apart = kSingleChunks && kAcross == 4;
    return four_apart ? n / 8 * 8 + n % 8 / 2 + n % 2 * 4 : n;
  }
  static DEVICE int row(int i) { return nth_row(threadIdx.x / kAcross) + i * kDown; }
  static DEVICE int column(int j) {
    return (threadIdx.x % kAcross + j * kAcross) * kLength;
  }
  static DEVICE bool has_row(int i) {
    return TileType::kRows % kDown == 0 || row(i) < TileType::kRows;
  }

  // Calls body(row, column) for this thread's runs, at little cost in registers.
  template <class Body>
  static DEVICE void for_each(Body body) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < TileType::kRows * kRuns; i += kThreads) {
      unsigned j = i;
      const int across = peel(j, kAcross), n = peel(j, TileType::kRows);
      body(nth_row(n), (across + j * kAcross) * kLength);
    }
  }
};

// Whether a tensor's rows can reach such a tile as they are, 16 bytes at a time.
template <class TileType>
DEVICE bool can_copy(const Tensor& source, int dim) {
  using T = typename TileType::Element;
  const bool same_type = sizeof(T) <= 2 || source.dtype == kDtypeOf<T>;
  return source.vectors && same_type && dim % TileType::kChunk == 0;
}

template <int kThreads, class TileType, class RowAt>
DEVICE void copy_tile(TileType& tile, int first_column, int dim, RowAt row_at) {
  using T = typename TileType::Element;
  using Mine = Share<kThreads, TileType>;
#pragma unroll
  for (int i = 0; i < Mine::kRowCount; ++i) {
    if (!Mine::has_row(i)) break;
    const Row row = row_at(Mine::row(i));
    const T* source = reinterpret_cast<const T*>(row.address) + first_column;
#pragma unroll
    for (int j = 0; j < Mine::kRunCount; ++j) {
      const int column = Mine::column(j);
      ptx::copy_async(&tile.at[Mine::row(i)][column], source + column,
                      row.present && first_column + column < dim);
    }
  }
}

// Half-precision rows into a float32 tile. All loads are issued before the first is
// needed, because nothing else hides their latency.
template <int kThreads, class TileType, class RowAt>
DEVICE void widen_tile(TileType& tile, int dtype, int first_column, int dim,
                       RowAt row_at) {
  using Mine = Share<kThreads, TileType, 8>;
  constexpr int kBatch = Mine::kRowCount % 2 == 0 && Mine::kRunCount <= 2 ? 2 : 1;
#pragma unroll 1
  for (int i = 0; i < Mine::kRowCount && Mine::has_row(i); i += kBatch) {
    Run<unsigned, 4> bits[kBatch][Mine::kRunCount] = {};
#pragma unroll
    for (int n = 0; n < kBatch * Mine::kRunCount; ++n) {
      const int b = n / Mine::kRunCount, j = n % Mine::kRunCount;
      const Row row = row_at(Mine::row(i + b));
      const int column = first_column + Mine::column(j);
      if (row.present && column < dim) {
        bits[b][j] = load<Run<unsigned, 4>>(row.address + 2 * column);
      }
    }
#pragma unroll
    for (int n = 0; n < kBatch * Mine::kRunCount; ++n) {
      const int b = n / Mine::kRunCount, j = n % Mine::kRunCount;
      store(&tile.at[Mine::row(i + b)][Mine::column(j)],
            dtype == kFloat16 ? unpack_run<float16, 8>(bits[b][j])
                              : unpack_run<bfloat16, 8>(bits[b][j]));
    }
  }
}

// Any strides and alignment. Only float32 and float64 tiles ever convert.
template <int kThreads, class TileType, class RowAt>
DEVICE void gather_tile(TileType& tile, const Tensor& source, int first_column, int dim,
                        RowAt row_at) {
  using T = typename TileType::Element;
  constexpr int kChunk = TileType::kChunk;
  Share<kThreads, TileType>::for_each([&](int r, int column) {
    const Row row = row_at(r);
    const int from = first_column + column, stop = row.present ? dim : 0;
    T* target = &tile.at[r][column];
    if constexpr (sizeof(T) <= 2) {
      store(target, read_stored_run<T, kChunk>(source, row.address, from, stop));
    } else {
      store(target, read_run<T, kChunk>(source, row.address, from, stop));
    }
  });
}

// Starts filling a tile with the columns of `source` from `first_column` on. Row r
// comes from row_at(source, r), and whatever lies beyond the source is zero. The tile
// is ready after `await_tiles`.
template <int kThreads, class TileType, class RowAt>
DEVICE void load_tile(TileType& tile, const Tensor& source, int first_column, int dim,
                      RowAt row_at) {
  using T = typename TileType::Element;
  const auto row_of_source = [&](int r) { return row_at(source, r); };
  if (can_copy<TileType>(source, dim)) {
    copy_tile<kThreads>(tile, first_column, dim, row_of_source);
    return;
  }
  if constexpr (kSame<T, float>) {
    if (source.vectors && source.dtype <= kBfloat16 && dim % 8 == 0) {
      widen_tile<kThreads>(tile, source.dtype, first_column, dim, row_of_source);
      return;
    }
  }
  gather_tile<kThreads>(tile, source, first_column, dim, row_of_source);
}

// Afterwards every requested tile can be read, and every older one can be overwritten.
DEVICE void await_tiles() {
  ptx::wait_for_copies();
  __syncthreads();
}

// Zeroes the rows whose bit in `kept` is clear.
template <int kThreads, class TileType>
DEVICE void keep_rows(TileType& tile, uint64 kept) {
  // A warp takes a row at a time, so its lanes all agree on whether to store.
#pragma unroll 1
  for (int r = warp_id(); r < TileType::kRows; r += kThreads / kWarpSize) {
    if (kept >> r & 1) continue;
#pragma unroll 1
    for (int c = lane_id(); c < TileType::kWidth / TileType::kChunk; c += kWarpSize)
      store(&tile.at[r][c * TileType::kChunk], Run<unsigned, 4>{});
  }
}
