// The exact best keys of each query, best first. A block takes one query.
//
// Score and index together make a rank that no two keys share. A radix selection finds
// the lowest rank to keep, the keys from there up are collected in any order, and a
// bitonic sort orders them. Only integers are added atomically, so bits are repeatable.
#include "indexer_chunk.cuh"

struct TopKJob {
  IndexerChunk chunk;
  Tensor indices, best_scores;
  int top_k;
};

// More keys than this are found in several rounds, each below the last.
constexpr int kRoundKeys = 2048;
constexpr int kBins = 256;

template <class S>
struct alignas(8) Rank {
  using Bits = typename ScoreBits<S>::Type;
  static constexpr int kScoreDigits = sizeof(Bits), kDigits = kScoreDigits + 4;

  Bits score;    // ordered as the numbers are, with -0 as +0; then NaN, then holes
  unsigned tie;  // larger for a lower index

  static DEVICE Rank of(const S* scores, int key) {
    constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
    constexpr Bits kHole = ScoreBits<S>::kHole;
    const Bits bits = load<Bits>(scores + key), size = bits & ~kSign;
    const Bits ordered = bits & kSign ? kSign - size : kSign + size;
    return {bits == kHole ? 0 : size >= kHole ? 1 : ordered, ~unsigned(key)};
  }

  static DEVICE Rank lowest() { return {0, 0}; }
  static DEVICE Rank highest() { return {~Bits(0), ~0u}; }

  DEVICE int key() const { return ~tie; }
  DEVICE bool is_hole() const { return score == 0; }
  DEVICE bool operator<(Rank other) const {
    return score < other.score || (score == other.score && tie < other.tie);
  }

  // Digits are bytes, counted from the most significant.
  DEVICE int digit(int place) const {
    return (place < kScoreDigits ? score >> 8 * (kScoreDigits - 1 - place)
                                 : tie >> 8 * (kDigits - 1 - place)) &
           0xff;
  }
  DEVICE Rank with_digit(int place, unsigned digit) const {
    if (place >= kScoreDigits) {
      const int shift = 8 * (kDigits - 1 - place);
      return {score, (tie & ~(0xffu << shift)) | digit << shift};
    }
    const int shift = 8 * (kScoreDigits - 1 - place);
    return {(score & ~(Bits(0xff) << shift)) | Bits(digit) << shift, tie};
  }
};

template <class S>
struct Selection {
  Rank<S> best[kRoundKeys];
  int histogram[kBins];
  int bin, in_bin, above_bin;  // where the selection goes on
  int collected;

  // Calls body(rank) for the keys from `low` to `high`, both included.
  template <class Body>
  static DEVICE void for_each(const S* scores, Span keys, Rank<S> low, Rank<S> high,
                              Body body) {
    constexpr int kBatch = 4;  // loads in flight
    for (int first = keys.start + threadIdx.x; first < keys.stop;
         first += kBatch * blockDim.x) {
      Rank<S> ranks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        ranks[i] = Rank<S>::of(scores, min(first + i * int(blockDim.x), keys.stop - 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool present = first + i * int(blockDim.x) < keys.stop;
        if (present && !(ranks[i] < low) && !(high < ranks[i])) body(ranks[i]);
      }
    }
  }

  // One warp finds the bin that holds the `wanted`-th best key.
  DEVICE void find_bin(int wanted) {
    constexpr int kLaneBins = kBins / kWarpSize;
    const int lane = lane_id(), top = kBins - 1 - lane * kLaneBins;
    int mine = 0;
    for (int i = 0; i < kLaneBins; ++i) mine += histogram[top - i];
    for (int i = 0, above = scan_lanes(mine) - mine; i < kLaneBins; ++i) {
      const int count = histogram[top - i];
      if (above < wanted && wanted <= above + count) {
        bin = top - i, in_bin = count, above_bin = above;
      }
      above += count;
    }
  }

  // A rank from which exactly `wanted` keys reach up to `ceiling`.
  DEVICE Rank<S> find_floor(const S* scores, Span keys, Rank<S> ceiling, int wanted) {
    Rank<S> low = Rank<S>::lowest(), high = Rank<S>::highest();
    for (int place = 0; place < Rank<S>::kDigits; ++place) {
      for (int i = threadIdx.x; i < kBins; i += blockDim.x) histogram[i] = 0;
      __syncthreads();
      for_each(scores, keys, low, ceiling < high ? ceiling : high,
               [&](Rank<S> rank) { atomicAdd(&histogram[rank.digit(place)], 1); });
      __syncthreads();
      if (warp_id() == 0) find_bin(wanted);
      __syncthreads();
      low = low.with_digit(place, bin), high = high.with_digit(place, bin);
      wanted -= above_bin;
      if (wanted == in_bin) break;
    }
    return low;
  }

  // Leaves the `count` keys from `floor` to `ceiling` in `best`, best first.
  DEVICE void collect_sorted(const S* scores, Span keys, Rank<S> floor, Rank<S> ceiling,
                             int count) {
    int size = 1;
    while (size < count) size *= 2;
    if (threadIdx.x == 0) collected = 0;
    for (int i = count + threadIdx.x; i < size; i += blockDim.x) {
      best[i] = Rank<S>::lowest();
    }
    __syncthreads();
    for_each(scores, keys, floor, ceiling,
             [&](Rank<S> rank) { best[atomicAdd(&collected, 1)] = rank; });
    __syncthreads();
    for (int length = 2; length <= size; length *= 2) {
      for (int gap = length / 2; gap > 0; gap /= 2) {
        for (int i = threadIdx.x; i < size / 2; i += blockDim.x) {
          const int first = 2 * i - (i & (gap - 1));
          const Rank<S> a = best[first], b = best[first + gap];
          if ((a < b) == ((first & length) == 0))
            best[first] = b, best[first + gap] = a;
        }
        __syncthreads();
      }
    }
  }
};

template <class S, int kSharedBytes>
__global__ void __launch_bounds__(1024)
    indexer_top_k(const __grid_constant__ TopKJob job) {
  static_assert(sizeof(Selection<S>) <= kSharedBytes, "the host asks for too little");
  auto& selection = *reinterpret_cast<Selection<S>*>(ptx::shared_memory());
  const IndexerChunk& chunk = job.chunk;
  unsigned pair = blockIdx.x;
  const int query = chunk.first_query + peel(pair, chunk.queries);
  uint64 batch = chunk.first_pair + pair;
  const int kv_head = peel(batch, chunk.kv_heads);
  const S* scores = chunk.scores_of<S>(pair, query);
  const Span keys = chunk.keys.keys_of(batch, query);
  const int visible = keys.empty() ? 0 : keys.stop - keys.start;
  const int found = min(visible, job.top_k);

  const auto write = [&](int slot, int key) {
    reinterpret_cast<int*>(job.indices.row(batch, kv_head, query))[slot] = key;
    if (!job.best_scores.data) return;
    reinterpret_cast<S*>(job.best_scores.row(batch, kv_head, query))[slot] =
        key < 0 ? -infinity<S>() : scores[key];
  };
  Rank<S> ceiling = Rank<S>::highest();
  for (int done = 0; done < found; done += kRoundKeys) {
    const int count = min(found - done, kRoundKeys);
    const Rank<S> floor = done + count == visible
                              ? Rank<S>::lowest()
                              : selection.find_floor(scores, keys, ceiling, count);
    selection.collect_sorted(scores, keys, floor, ceiling, count);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const Rank<S> rank = selection.best[i];
      write(done + i, rank.is_hole() ? -1 : rank.key());
    }
    ceiling = selection.best[count - 1];
    --ceiling.tie;  // The next round starts just below this one.
    __syncthreads();
  }
  for (int slot = found + threadIdx.x; slot < job.top_k; slot += blockDim.x)
    write(slot, -1);
}
