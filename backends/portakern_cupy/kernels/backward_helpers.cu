// The small kernels before and after those of backward.cu.
#include "row_stats.cuh"

struct DeltaJob {
  Tensor out, dout, lse, dlse, row_stats;
  Refinement refinement;
  KeyRange keys;
  int64 rows;
  int heads, q_len, value_dim;
};

// delta = sum(dout * out) - dlse, by eight lanes for each query.
template <class S>
__global__ void attention_delta(const __grid_constant__ DeltaJob job) {
  constexpr int kLanes = 8, kRun = 8;
  uint64 index = grid_thread_id() / kLanes;
  const bool present = index < job.rows;
  const int token = peel(index, job.q_len), head = peel(index, job.heads),
            batch = index;
  const auto row = [&](const Tensor& tensor) { return tensor.row(batch, head, token); };

  S delta = 0;
  for (int column = threadIdx.x % kLanes * kRun; present && column < job.value_dim;
       column += kLanes * kRun) {
    const auto out = read_run<S, kRun>(job.out, row(job.out), column, job.value_dim);
    const auto dout = read_run<S, kRun>(job.dout, row(job.dout), column, job.value_dim);
#pragma unroll
    for (int i = 0; i < kRun; ++i) delta += out.at[i] * dout.at[i];
  }
  delta = sum_lanes(delta, kLanes);
  if (!present || threadIdx.x % kLanes != 0) return;
  if (job.dlse.data) delta -= load<S>(row(job.dlse));
  store(row(job.row_stats),
        RowStats<S>{load<S>(row(job.lse)), delta, job.keys.keys_of(batch, token)});
  store(row(job.refinement.shifts), S(0));
  if (head == 0 && token == 0) job.refinement.flag(batch) = false;
}

struct SpanJob {
  Tensor spans;
  KeyRange keys;
  int q_len, key_tiles, tile_keys;
};

// With range arrays, finding the queries that see a tile of keys takes a scan. One warp
// does it here, so that not every head's block has to.
__global__ void find_query_spans(const __grid_constant__ SpanJob job) {
  unsigned batch = blockIdx.x;
  const int tile = peel(batch, job.key_tiles), first = tile * job.tile_keys;
  const Span queries =
      job.keys.queries_seeing(batch, {first, first + job.tile_keys}, {0, job.q_len});
  if (lane_id() == 0) store(job.spans.row(batch, 0, tile), queries);
}

struct SumJob {
  Tensor parts, out;
  int64 threads;
  int heads, tokens, dim, splits;
};

// Adds up, in a fixed order, the partial sums of blocks that share dk, dv or dbias.
template <class S>
__global__ void sum_splits(const __grid_constant__ SumJob job) {
  constexpr int kRun = 4;
  uint64 index = grid_thread_id();
  if (index >= job.threads) return;
  const int column = peel(index, ceil_div(job.dim, kRun)) * kRun;
  const int token = peel(index, job.tokens), head = peel(index, job.heads);
  Run<S, kRun> sums = {};
  for (int split = 0; split < job.splits; ++split) {
    const char* row = job.parts.row(index * job.splits + split, head, token);
    const auto part = read_stored_run<S, kRun>(job.parts, row, column, job.dim);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums.at[i] += part.at[i];
  }
  write_run(job.out, job.out.row(index, head, token), column, job.dim, sums);
}
