// Finds the live cells of a mask, once for all the heads and kernels that share it.
#include "addends.cuh"
#include "mask_cells.cuh"

struct MaskCellsJob {
  Tensor mask, cells;
  int64 warps;
  int kv_heads, group, queries, keys;  // of the mask: one where it broadcasts
};

DEVICE bool mask_shows(const Tensor& mask, const char* entry) {
  if (mask.dtype == kBool) return load<byte>(entry);
  bool shows;
  with_float_type(mask.dtype, [&](auto stored) {
    using T = decltype(stored);
    shows = !(Acc<T>(load<T>(entry)) <= Acc<T>(kLowest<T>));
  });
  return shows;
}

// A warp takes two neighbouring cells. Each lane goes down one key's column.
__global__ void find_live_cells(const __grid_constant__ MaskCellsJob job) {
  uint64 index = grid_thread_id() / kWarpSize;
  if (index >= job.warps) return;
  const int key = peel(index, ceil_div(job.keys, kWarpSize)) * kWarpSize + lane_id();
  const int row = peel(index, ceil_div(job.queries, kCell));
  const int kv_head = peel(index, job.kv_heads);
  const int stop = key < job.keys ? min((row + 1) * kCell, job.queries) : 0;
  bool shows = false;
  for (int head = 0; head < job.group && !shows; ++head) {
    for (int query = row * kCell; query < stop && !shows; ++query) {
      const char* entries = job.mask.row(index, kv_head * job.group + head, query);
      shows = mask_shows(job.mask, entries + key * job.mask.dim_stride);
    }
  }
  const unsigned live =
      __ballot_sync(kAllLanes, shows) >> lane_id() & ((1 << kCell) - 1);
  if (key % kCell == 0 && key < job.keys) {
    store(job.cells.row(index, kv_head, row) + key / kCell * job.cells.dim_stride,
          byte(live != 0));
  }
}
