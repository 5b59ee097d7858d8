// Attention over ranges of keys: prefill and decode.
#include "forward.cuh"
#include "tile_plan.cuh"

struct AttentionJob {
  ForwardJob forward;
  Scoring scoring;
  Cache cache;
  Tensor plans;
  int batch;
  int plan_blocks;  // for each batch row, key head and slice
};

// Gives a block its work for one turn of a packed call, if there is any. A plan's tiles
// and their splits are dealt to its blocks in rounds, the last tile first.
DEVICE bool follow_plan(const AttentionJob& job, int turn, ForwardBlock& block,
                        Span& rows) {
  unsigned index = blockIdx.x;
  block.slice = peel(index, job.forward.slices);
  block.kv_head = peel(index, job.forward.shape.kv_heads);
  block.batch = peel(index, job.batch);
  index += turn * job.plan_blocks;
  TilePlan& plan = TilePlan::of(job.plans, block.batch);
  block.splits = uniform(plan.splits);
  block.split = peel(index, block.splits);
  const int tile = uniform(plan.tiles) - 1 - int(index);
  if (tile < 0) return false;
  rows = uniform({plan.bounds()[tile], plan.bounds()[tile + 1]});
  return true;
}

template <class Tiles, Variant kVariant, Access kAccess = kDirect>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention(const __grid_constant__ AttentionJob job) {
  using Keys = RangedKeys<Tiles, kVariant>;
  auto& shared = Tiles::template shared<ForwardShared<Tiles, Keys, kAccess>>();
  const ForwardJob& forward = job.forward;
  ForwardBlock block(forward, job.scoring.keys.grows());
  Span rows = {block.row_tile * Tiles::kRows,
               forward.shape.q_len * forward.shape.group};
  const bool planned = kAccess == kPacked || (kAccess > kPacked && job.plans.data);
  for (int turn = 0;; ++turn) {
    if (planned && !follow_plan(job, turn, block, rows)) return;
    const QueryRows queries = {block.batch, block.kv_head, forward.shape.group, rows};
    const Keys keys(job.scoring, queries, shared.keys);
    attend<Tiles>(forward, job.cache, block, queries, keys, shared);
    if (!planned) return;
    __syncthreads();  // Slower warps may be staging results where the next tile goes.
  }
}
