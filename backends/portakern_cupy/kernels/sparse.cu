// Attention over listed keys, on tiles: for blocks, and for lists that many heads
// share.
#include "forward.cuh"
#include "listed_keys.cuh"

struct SparseJob {
  ForwardJob forward;
  Scoring scoring;
  Cache cache;
  Lists lists;
};

template <class Tiles, Variant kVariant, Walk kWalk, Access kAccess = kDirect>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    sparse_attention(const __grid_constant__ SparseJob job) {
  using Keys = ListedKeys<Tiles, kVariant, kWalk>;
  auto& shared = Tiles::template shared<ForwardShared<Tiles, Keys, kAccess>>();
  const ForwardJob& forward = job.forward;
  const ForwardBlock block(forward, /*uneven=*/false);
  const QueryRows queries = rows_of_list<Tiles::kRows>(
      job.lists, forward.shape, block.batch, block.kv_head, block.row_tile);
  if (queries.rows.empty()) return;
  const Keys keys(job.scoring, job.lists, queries, shared.keys);
  attend<Tiles>(forward, job.cache, block, queries, keys, shared);
}
