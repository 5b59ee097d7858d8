// The instructions that a warp's lanes execute together.
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "simt.h"

// How many mma instructions have run, for tests of how much work a call does.
extern "C" {
long long mma_count = 0;
}

namespace simt {
namespace {

template <class Operands>
Operands& of(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

// Also insists that the eight rows of a matrix lie in different banks.
void read_matrix(void* const* operands, int matrix, uint16_t (&values)[8][8]) {
  unsigned banks = 0;
  for (int row = 0; row < 8; ++row) {
    const char* address =
        static_cast<const char*>(of<MatrixLoad>(operands, 8 * matrix + row).row);
    const auto offset = address - shared_memory();
    if (offset < 0) fail("access out of bounds");
    if (offset % 16) fail("misaligned access");
    banks |= 1u << offset / 16 % 8;
    std::memcpy(values[row], address, 16);
  }
  if (banks != 0xff) fail("bank conflict in ldmatrix");
}

template <bool kTransposed>
void load(void* const* operands) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t m[8][8];
    read_matrix(operands, matrix, m);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int g = lane / 4, t = lane % 4 * 2;
      const unsigned low = kTransposed ? m[t][g] : m[g][t];
      const unsigned high = kTransposed ? m[t + 1][g] : m[g][t + 1];
      of<MatrixLoad>(operands, lane).registers[matrix] = low | high << 16;
    }
  }
}

const std::vector<float> kFloat16Values = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    values[bits] = __half2float(__half_raw{static_cast<unsigned short>(bits)});
  }
  return values;
}();

float from_float16(unsigned bits) { return kFloat16Values[bits]; }

float from_bfloat16(unsigned bits) {
  float value;
  bits <<= 16;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <float (*widen)(unsigned)>
void multiply(void* const* operands) {
  using Row = float __attribute__((vector_size(32)));
  float a[16][16];
  Row b[16], c[16] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& mine = of<Mma>(operands, lane);
    const int g = lane / 4, t = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      float* pair = &a[g + i % 2 * 8][t + i / 2 * 8];
      pair[0] = widen(mine.a[i] & 0xffff), pair[1] = widen(mine.a[i] >> 16);
    }
    for (int i = 0; i < 2; ++i) {
      b[t + 8 * i][g] = widen(mine.b[i] & 0xffff);
      b[t + 8 * i + 1][g] = widen(mine.b[i] >> 16);
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int m = 0; m < 16; ++m) c[m] += a[m][k] * b[k];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of<Mma>(operands, lane).c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
  ++mma_count;
}

}  // namespace

void shuffle(void* const* operands) {
  for (int lane = 0; lane < kLanes; ++lane) {
    Shuffle& mine = of<Shuffle>(operands, lane);
    if (unsigned(mine.source_lane) >= kLanes)
      fail("shuffle from a lane that is not there");
    mine.result = of<Shuffle>(operands, mine.source_lane).value;
  }
}

void vote_any(void* const* operands) {
  bool any = false;
  for (int lane = 0; lane < kLanes; ++lane) any |= of<Vote>(operands, lane).value;
  for (int lane = 0; lane < kLanes; ++lane) of<Vote>(operands, lane).value = any;
}

void match_any(void* const* operands) {
  for (int lane = 0; lane < kLanes; ++lane) {
    Match& own = of<Match>(operands, lane);
    for (int other = 0; other < kLanes; ++other)
      own.lanes |= unsigned(of<Match>(operands, other).value == own.value) << other;
  }
}

void load_matrices(void* const* operands) { load<false>(operands); }
void load_matrices_transposed(void* const* operands) { load<true>(operands); }
void mma_float16(void* const* operands) { multiply<from_float16>(operands); }
void mma_bfloat16(void* const* operands) { multiply<from_bfloat16>(operands); }

}  // namespace simt
