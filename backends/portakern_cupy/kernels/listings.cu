// Sorts each set of lists' slots by the block that they name, a digit at a time. The
// sort is stable and has no atomics, so gradients are summed in one order at every run.
#include "listings.cuh"

constexpr int kSortSegment = 1024;  // listings for each warp
constexpr int kMostBins = 256;

struct SortJob {
  Lists lists;
  KeyRange keys;
  Tensor source;  // absent in the first pass, which reads the indices
  Tensor target;  // absent while counting
  Tensor counts;  // for each bin, that of each segment and then their sum
  int heads, entries, segments, shift, bins;

  DEVICE int* counts_of(int batch, int head, int bin) const {
    return reinterpret_cast<int*>(counts.row(batch, head, bin));
  }

  // Slots that name no key, or none that the range's numbers let a query see, go last.
  DEVICE Listing read(int batch, int head, int i) const {
    if (source.data) return load<Listing>(source.row(batch, head, i));
    unsigned list = i;
    const int slot = peel(list, lists.slots);
    const int block = lists.block_in(lists.row(batch, head, list), slot);
    const int first = list * lists.q_block;
    const Span seeing = keys.queries_in_band(lists.tile_of(block, 0, lists.k_block),
                                             {first, first + lists.q_block});
    return {seeing.empty() ? lists.key_blocks : block, i};
  }
};

// A block is one warp. It counts a segment's digits, or given the sums of earlier
// counts, moves its listings to their places.
__global__ void sort_listings(const __grid_constant__ SortJob job) {
  int* next = reinterpret_cast<int*>(ptx::shared_memory());
  unsigned batch = blockIdx.x;
  const int segment = peel(batch, job.segments), head = peel(batch, job.heads);
  const int lane = lane_id();
  for (int bin = lane, before = 0; bin - lane < job.bins; bin += kWarpSize) {
    const bool moves = job.target.data && bin < job.bins;
    const int* counts = job.counts_of(batch, head, bin);
    const int total = moves ? counts[job.segments] : 0, through = scan_lanes(total);
    next[bin] = moves ? before + through - total + counts[segment] : 0;
    before += __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
  __syncwarp();
  const int stop = min((segment + 1) * kSortSegment, job.entries);
  for (int i = segment * kSortSegment + lane; i - lane < stop; i += kWarpSize) {
    const bool present = i < stop;
    const Listing listing = present ? job.read(batch, head, i) : Listing{};
    const int bin = present ? listing.key_block >> job.shift & (job.bins - 1) : -1;
    const int place = present ? next[bin] : 0;
    const unsigned alike = __match_any_sync(kAllLanes, bin);
    const int rank = __popc(alike & ((1u << lane) - 1));
    __syncwarp();
    if (present && rank == 0) next[bin] = place + __popc(alike);
    if (present && job.target.data)
      store(job.target.row(batch, head, place + rank), listing);
    __syncwarp();
  }
  for (int bin = lane; !job.target.data && bin < job.bins; bin += kWarpSize)
    job.counts_of(batch, head, bin)[segment] = next[bin];
}

// A block is one warp, and replaces each count of one bin by the sum of those before.
__global__ void scan_counts(const __grid_constant__ SortJob job) {
  unsigned batch = blockIdx.x;
  const int bin = peel(batch, job.bins), head = peel(batch, job.heads);
  int* counts = job.counts_of(batch, head, bin);
  const int lane = lane_id();
  for (int i = lane, before = 0; i - lane <= job.segments; i += kWarpSize) {
    const int count = i < job.segments ? counts[i] : 0, through = scan_lanes(count);
    if (i <= job.segments) counts[i] = before + through - count;
    before += __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
}

struct StartsJob {
  Listings listings;
  int64 threads;
  int heads, entries, key_blocks;
};

// Each thread searches for where one block's listings start.
__global__ void find_starts(const __grid_constant__ StartsJob job) {
  uint64 batch = grid_thread_id();
  if (batch >= job.threads) return;
  const int block = peel(batch, job.key_blocks + 1), head = peel(batch, job.heads);
  int low = 0;
  for (int high = job.entries; low < high;) {
    const int middle = (low + high) / 2;
    if (job.listings.at(batch, head, middle).key_block < block) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  store(job.listings.starts.row(batch, head, block), low);
}
