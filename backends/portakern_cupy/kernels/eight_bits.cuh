// int8 and float8_e4m3fn. Every tile's type holds all their values exactly, so tiles
// are decoded without their scales, which are applied later and in full precision.
#pragma once

#include "tile.cuh"

// Two neighbouring bytes of a word, from byte 2 * kPair on, as a pair of float16.
// It takes no instruction that only recent GPUs have, and no slow integer conversion.
template <Dtype kStored, int kPair>
DEVICE unsigned decode_pair(unsigned word) {
  const auto halves = [](unsigned bits) { return reinterpret_cast<__half2&>(bits); };
  __half2 pair;
  if constexpr (kStored == kInt8) {
    // From 1024 on, float16 counts in ones. So these bits are 1152 plus the byte.
    const unsigned low_bytes = __byte_perm(word, 0, kPair ? 0x4342 : 0x4140);
    pair = __hsub2(halves(low_bytes ^ 0x64806480u), halves(0x64806480u));
  } else {
    // In float16's fields, the same bits are 256 times too small, subnormals included.
    const unsigned high_bytes = __byte_perm(word, 0, kPair ? 0x3424 : 0x1404);
    const unsigned size = high_bytes >> 1 & 0x3f803f80u;
    const unsigned nan = (size + 0x00800080u) & 0x40004000u;  // Only all ones carry.
    const unsigned sign = high_bytes & 0x80008000u;
    pair = __hmul2(halves(sign | size | nan), halves(0x5c005c00u));
  }
  return reinterpret_cast<const unsigned&>(pair);
}

using Bytes = Run<unsigned, 4>;
constexpr int kByteRun = sizeof(Bytes);

template <Dtype kStored, class T>
DEVICE void store_decoded(T* target, const Bytes& bytes) {
  Packed<T, kByteRun> run;
#pragma unroll
  for (int i = 0; i < kByteRun / 2; ++i) {
    const unsigned word = bytes.at[i / 2];
    const unsigned pair =
        i % 2 ? decode_pair<kStored, 1>(word) : decode_pair<kStored, 0>(word);
    if constexpr (kSame<T, float16>) {
      run.at[i] = pair;
    } else {
      float low, high;
      unpack<float16>(pair, low, high);
      if constexpr (kIsHalf<T>) {
        run.at[i] = pack<T>(low, high);
      } else {
        run.at[2 * i] = low, run.at[2 * i + 1] = high;
      }
    }
  }
  store(target, run);
}

// Fills a tile from bytes_at(row, column). Neighbouring threads take neighbouring rows,
// whose padding spreads them over the banks.
template <int kThreads, class TileType, class BytesAt>
DEVICE void decode_tile(TileType& tile, int dtype, BytesAt bytes_at) {
  constexpr unsigned kRuns = TileType::kRows * TileType::kWidth / kByteRun;
#pragma unroll 2
  for (unsigned i = threadIdx.x; i < kRuns; i += kThreads) {
    const int row = i % TileType::kRows, column = i / TileType::kRows * kByteRun;
    const Bytes bytes = bytes_at(row, column);
    dtype == kInt8 ? store_decoded<kInt8>(&tile.at[row][column], bytes)
                   : store_decoded<kFloat8>(&tile.at[row][column], bytes);
  }
}

// Where the bytes of a tile arrive, by `load_tile`, while other work goes on.
template <class TileType>
struct ByteTile : Tile<byte, TileType::kRows, (TileType::kWidth + 63) / 64 * 64> {
  template <int kThreads>
  DEVICE void decode(TileType& tile, int dtype) const {
    decode_tile<kThreads>(tile, dtype, [this](int row, int column) {
      return load<Bytes>(&this->at[row][column]);
    });
  }
};

// A tensor that `load_tile` decodes on the spot, for want of a ByteTile.
struct Encoded {
  const Tensor& tensor;
};

template <int kThreads, class TileType, class RowAt>
DEVICE void load_tile(TileType& tile, Encoded source, int first_column, int dim,
                      RowAt row_at) {
  decode_tile<kThreads>(tile, source.tensor.dtype, [&](int r, int column) {
    const Row row = row_at(source.tensor, r);
    const auto run = read_stored_run<byte, kByteRun>(
        source.tensor, row.address, first_column + column, row.present ? dim : 0);
    return reinterpret_cast<const Bytes&>(run);
  });
}
