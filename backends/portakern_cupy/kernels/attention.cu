// Attention over ranges of keys: prefill and decode.
#include "forward.cuh"

struct AttentionJob {
  ForwardJob forward;
  Scoring scoring;
};

template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention(const __grid_constant__ AttentionJob job) {
  using Keys = RangedKeys<Tiles, kVariant>;
  auto& shared = Tiles::template shared<ForwardShared<Tiles, Keys>>();
  const ForwardJob& forward = job.forward;
  const ForwardBlock block(forward);
  const QueryRows queries = {
      block.batch,
      block.kv_head,
      forward.shape.group,
      {block.row_tile * Tiles::kRows, forward.shape.q_len * forward.shape.group}};
  const Keys keys(job.scoring, queries, shared.keys);
  attend<Tiles>(forward, block, queries, keys, shared);
}
