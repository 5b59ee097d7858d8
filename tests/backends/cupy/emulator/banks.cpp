// Finds bank conflicts in ordinary accesses to shared memory.
//
// Built with WATCHING_OPTIONS (see build.py), a kernel calls the address sanitizer's
// hooks, which are defined here, before each load and store. What a warp's lanes access
// at one place in the code, on their n-th time there, counts as one instruction.
#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

#include "simt.h"

// How many instructions have been judged, so that tests can tell that some were.
extern "C" {
long long watched_count = 0;
}

namespace simt {
namespace {

constexpr int kBanks = 32, kWordBytes = 4, kWidestBytes = 16;

struct Site {
  int bytes;
  std::vector<int> offsets[kLanes];
};

std::map<const void*, Site> sites;

void note(const void* code, const char* address, int bytes) {
  if (!is_shared(address)) return;
  Site& site = sites[code];
  site.bytes = bytes;
  site.offsets[thread_index.x % kLanes].push_back(address - shared_memory());
}

// Hardware serves as many lanes together as move 128 bytes. They may share a word, but
// not a bank. A longer access is several of the widest, which all conflict alike.
bool conflicts(const Site& site, size_t turn) {
  const int words = (std::min(site.bytes, kWidestBytes) + kWordBytes - 1) / kWordBytes;
  const int together = kBanks / words;
  for (int first = 0; first < kLanes; first += together) {
    std::map<int, int> word_in_bank;
    for (int lane = first; lane < first + together; ++lane) {
      if (turn >= site.offsets[lane].size()) continue;
      for (int i = 0; i < words; ++i) {
        const int word = site.offsets[lane][turn] / kWordBytes + i;
        if (word_in_bank.emplace(word % kBanks, word).first->second != word)
          return true;
      }
    }
  }
  return false;
}

}  // namespace

void forget_accesses() { sites.clear(); }

void check_banks() {
  for (const auto& [code, site] : sites) {
    size_t turns = 0;
    for (const auto& offsets : site.offsets) turns = std::max(turns, offsets.size());
    for (size_t turn = 0; turn < turns; ++turn, ++watched_count) {
      if (conflicts(site, turn)) fail("bank conflict in a load, store or cp.async");
    }
  }
  forget_accesses();
}

}  // namespace simt

#define HOOKS(suffix, bytes, ...)                                                \
  extern "C" void __asan_load##suffix##_noabort(char* address, ##__VA_ARGS__) {  \
    simt::note(__builtin_return_address(0), address, bytes);                     \
  }                                                                              \
  extern "C" void __asan_store##suffix##_noabort(char* address, ##__VA_ARGS__) { \
    simt::note(__builtin_return_address(0), address, bytes);                     \
  }

HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(N, size, size_t size)

extern "C" void __asan_handle_no_return() {}
