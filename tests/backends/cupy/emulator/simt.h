// The emulator's runtime, as kernels see it. Each CUDA thread is a fibre.
#pragma once

namespace simt {

constexpr int kLanes = 32;

struct Index {
  unsigned x;
};
extern Index thread_index, block_index, block_size;

// Runs once all of a warp's lanes have arrived, on what each of them brought.
using WarpOperation = void (*)(void* const* operands);

void meet_warp(WarpOperation operation, int line, void* operands);
void meet_block(int line);
[[noreturn]] void fail(const char* problem);

char* shared_memory();
bool is_shared(const void* address);
void start_copy(void* target, const void* source, bool present);
void finish_copies();

// Judges what one warp has accessed since it last met, or drops that.
void check_banks();
void forget_accesses();

struct Shuffle {
  unsigned long long value, result;
  int source_lane;
};
struct Vote {
  bool value;
};
struct Match {
  int value;
  unsigned lanes;
};
struct MatrixLoad {
  const void* row;
  unsigned* registers;
};
struct Mma {
  const unsigned* a;
  unsigned b[2];
  float c[4];
};

void shuffle(void* const* operands);
void vote_any(void* const* operands);
void match_any(void* const* operands);
void load_matrices(void* const* operands);
void load_matrices_transposed(void* const* operands);
void mma_float16(void* const* operands);
void mma_bfloat16(void* const* operands);

}  // namespace simt
