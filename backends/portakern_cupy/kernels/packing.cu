// Cuts tiles of queries wherever one packed sequence ends and the next begins, which
// the host cannot see. A block plans one batch row.
#include "tile_plan.cuh"

struct PackingJob {
  Tensor plans;
  KeyRange keys;
  int q_len, group, tile_rows;
  int most_splits;  // that the host chose for tiles without cuts
};

// Sums `mine` over the threads before this one, and over all.
DEVICE void scan_block(int mine, int& before, int& total) {
  int* of_warp = reinterpret_cast<int*>(ptx::shared_memory());
  const int lane = lane_id(), through = scan_lanes(mine);
  if (lane == kWarpSize - 1) of_warp[warp_id()] = through;
  __syncthreads();
  const int warp_sum = lane < int(blockDim.x) / kWarpSize ? of_warp[lane] : 0;
  before = sum_lanes(lane < warp_id() ? warp_sum : 0) + through - mine;
  total = sum_lanes(warp_sum);
}

// Calls body(query, is_cut). A cut parts neighbours that have no key in common, unless
// neither has any, or a tile begins there anyway.
template <class Body>
DEVICE void for_own_queries(const PackingJob& job, Body body) {
  const int length = ceil_div(job.q_len, blockDim.x), first = threadIdx.x * length;
  if (first >= job.q_len) return;
  Span last = job.keys.keys_of(blockIdx.x, max(first - 1, 0));
  for (int query = first; query < min(first + length, job.q_len); ++query) {
    const Span keys = job.keys.keys_of(blockIdx.x, query);
    const bool apart = keys.intersect(last).empty() && !(keys.empty() && last.empty());
    body(query, apart && query * job.group % job.tile_rows != 0);
    last = keys;
  }
}

__global__ void __launch_bounds__(1024)
    plan_tiles(const __grid_constant__ PackingJob job) {
  int mine = 0, cuts, all_cuts;
  for_own_queries(job, [&](int, bool is_cut) { mine += is_cut; });
  scan_block(mine, cuts, all_cuts);

  TilePlan& plan = TilePlan::of(job.plans, blockIdx.x);
  for_own_queries(job, [&](int query, bool is_cut) {
    const int row = query * job.group;
    int tile = ceil_div(row, job.tile_rows);
    if (is_cut) plan.bounds()[tile + cuts++] = row;
    for (; tile * job.tile_rows < row + job.group; ++tile)
      plan.bounds()[tile + cuts] = tile * job.tile_rows;
  });
  if (threadIdx.x == 0) {
    const int rows = job.q_len * job.group, uncut = ceil_div(rows, job.tile_rows);
    plan.tiles = uncut + all_cuts;
    // Cuts make blocks too, so fewer splits fill the GPU.
    plan.splits = ceil_div(uncut * job.most_splits, plan.tiles);
    plan.bounds()[plan.tiles] = rows;
  }
}
