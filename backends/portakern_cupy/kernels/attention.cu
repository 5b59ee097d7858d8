// Attention over ranges of keys: prefill and decode.
#include "forward.cuh"

struct AttentionArguments {
  Forward call;
  Scoring scoring;
};

template <class Tiles, bool kModified>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention(const __grid_constant__ AttentionArguments arguments) {
  using Keys = RangedKeys<Tiles, kModified>;
  auto& shared = Tiles::template shared<ForwardShared<Tiles, Keys>>();
  const Forward& call = arguments.call;
  const ForwardBlock block(call);
  const QueryRows queries = {
      block.batch,
      block.kv_head,
      call.shape.group,
      {block.row_tile * Tiles::kRows, call.shape.q_len * call.shape.group}};
  const Keys keys(arguments.scoring, queries, shared.keys);
  attend<Tiles>(call, block, queries, keys, shared);
}
