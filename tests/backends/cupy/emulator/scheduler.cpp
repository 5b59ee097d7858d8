// Runs a grid, one thread at a time, in the order least kind to a missing barrier:
// each warp runs alone up to the next barrier, and each lane up to the next warp
// operation. Shared memory starts as NaN and ends at a page that cannot be touched.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "fibre.h"
#include "simt.h"

namespace simt {

Index thread_index, block_index, block_size;

namespace {

constexpr int kMostThreads = 1024, kMostSharedBytes = 256 * 1024;
// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr int kStackBytes = 96 * 1024 + 1088;
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};

enum Order { kAscending, kDescending, kShuffled };
enum State { kAtWarpOperation, kAtBarrier, kFinished };

struct Position {
  State state;
  int line;
  WarpOperation operation;

  bool operator!=(const Position& other) const {
    return state != other.state || line != other.line || operation != other.operation;
  }
};

struct Copy {
  void* target;
  const void* source;  // null for zeros
};

struct Thread {
  void* fibre;
  Position position;
  std::vector<Copy> copies;
};

Thread threads[kMostThreads];
void* operands_of_lane[kLanes];
int next_lane[kLanes];  // -1 after the last
void* scheduler_fibre;
void (*kernel)(const void*);
const void* kernel_arguments;
char *shared_start, *shared_stop;
sigjmp_buf on_failure;
char failure[256];

char* map(size_t bytes) {
  return static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

char* map_shared_memory_end() {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* end = map(kMostSharedBytes + page) + kMostSharedBytes;
  mprotect(end, page, PROT_NONE);
  return end;
}

void park(Position position) {
  Thread& self = threads[thread_index.x];
  self.position = position;
  const int lane = thread_index.x % kLanes, next = next_lane[lane];
  if (next >= 0) thread_index.x += next - lane;
  switch_fibre(&self.fibre, next < 0 ? scheduler_fibre : threads[thread_index.x].fibre);
}

void thread_main() {
  kernel(kernel_arguments);
  if (!threads[thread_index.x].copies.empty()) fail("a copy was never waited for");
  park({kFinished, 0, nullptr});
}

class Schedule {
 public:
  Schedule(Order order, unsigned seed) : order_(order), random_(seed) {}

  void arrange(std::vector<int>& items) {
    std::iota(items.begin(), items.end(), 0);
    if (order_ == kDescending) std::reverse(items.begin(), items.end());
    if (order_ == kShuffled) std::shuffle(items.begin(), items.end(), random_);
  }

 private:
  Order order_;
  std::minstd_rand random_;
};

// Static, because a failure jumps past destructors.
std::vector<int> lanes(kLanes), warps, blocks;

Position run_to_barrier(int warp) {
  Thread* team = threads + warp * kLanes;
  while (true) {
    thread_index.x = warp * kLanes + lanes[0];
    switch_fibre(&scheduler_fibre, team[lanes[0]].fibre);
    const Position position = team[0].position;
    for (int lane = 1; lane < kLanes; ++lane) {
      if (team[lane].position != position)
        fail("a warp's lanes wait at different places");
    }
    check_banks();
    if (position.state != kAtWarpOperation) return position;
    if (position.operation) position.operation(operands_of_lane);
  }
}

void run_block(Schedule& schedule) {
  static char* const stacks = map(size_t(kMostThreads) * kStackBytes);
  std::memset(shared_start, 0xff, shared_stop - shared_start);
  for (unsigned i = 0; i < block_size.x; ++i) {
    threads[i].fibre = make_fibre(stacks + size_t(i + 1) * kStackBytes, thread_main);
    threads[i].copies.clear();
  }
  Position position;
  do {
    schedule.arrange(warps);
    schedule.arrange(lanes);
    for (int i = 0; i < kLanes; ++i)
      next_lane[lanes[i]] = i + 1 < kLanes ? lanes[i + 1] : -1;
    position = run_to_barrier(warps[0]);
    for (size_t i = 1; i < warps.size(); ++i) {
      if (run_to_barrier(warps[i]) != position)
        fail("warps wait at different barriers");
    }
  } while (position.state != kFinished);
}

void on_signal(int signal) {
  fail(signal == SIGSEGV || signal == SIGBUS ? "access out of bounds"
       : signal == SIGFPE                    ? "division by zero"
                                             : "misaligned access");
}

}  // namespace

void fail(const char* problem) {
  std::snprintf(failure, sizeof failure, "%s (block %u, thread %u)", problem,
                block_index.x, thread_index.x);
  siglongjmp(on_failure, 1);
}

void meet_warp(WarpOperation operation, int line, void* operands) {
  operands_of_lane[thread_index.x % kLanes] = operands;
  park({kAtWarpOperation, line, operation});
}

void meet_block(int line) { park({kAtBarrier, line, nullptr}); }

char* shared_memory() { return shared_start; }

bool is_shared(const void* address) {
  return address >= shared_start && address < shared_stop;
}

void start_copy(void* target, const void* source, bool present) {
  if (!is_shared(target)) fail("access out of bounds");
  if ((uintptr_t(target) | uintptr_t(source)) % 16) fail("misaligned access");
  threads[thread_index.x].copies.push_back({target, present ? source : nullptr});
}

void finish_copies() {
  auto& copies = threads[thread_index.x].copies;
  for (const Copy& copy : copies) {
    copy.source ? std::memcpy(copy.target, copy.source, 16)
                : std::memset(copy.target, 0, 16);
  }
  copies.clear();
}

// Returns null, or what went wrong. Only one launch may run at a time.
extern "C" const char* launch(void (*run_thread)(const void*), const void* arguments,
                              int first_block, int block_stop, int threads_in_block,
                              int shared_bytes, Order order, unsigned seed) {
  static char* const shared_end = map_shared_memory_end();
  static struct sigaction previous[NSIG];
  kernel = run_thread, kernel_arguments = arguments;
  shared_stop = shared_end, shared_start = shared_end - shared_bytes;
  block_size.x = threads_in_block;
  warps.resize(threads_in_block / kLanes);
  blocks.resize(block_stop - first_block);
  failure[0] = 0;
  forget_accesses();

  struct sigaction action = {};
  action.sa_handler = on_signal;
  for (int signal : kSignals) sigaction(signal, &action, &previous[signal]);
  if (sigsetjmp(on_failure, 1) == 0) {
    Schedule schedule(order, seed);
    schedule.arrange(blocks);
    for (int block : blocks) {
      block_index.x = first_block + block;
      run_block(schedule);
    }
  }
  for (int signal : kSignals) sigaction(signal, &previous[signal], nullptr);
  return failure[0] ? failure : nullptr;
}

}  // namespace simt
