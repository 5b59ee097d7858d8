// The small kernels before and after those of backward.cu.
#include "query_facts.cuh"

struct DeltaArguments {
  Tensor out, dout, lse, dlse, facts;
  KeyRange keys;
  int64 rows;
  int heads, q_len, value_dim;
};

// delta = sum(dout * out) - dlse, by eight lanes for each query.
template <class S>
__global__ void attention_delta(const __grid_constant__ DeltaArguments call) {
  constexpr int kLanes = 8, kRun = 8;
  uint64 index = grid_thread_id() / kLanes;
  const bool present = index < call.rows;
  const int token = peel(index, call.q_len), head = peel(index, call.heads),
            batch = index;
  const auto row = [&](const Tensor& tensor) { return tensor.row(batch, head, token); };

  S delta = 0;
  for (int column = threadIdx.x % kLanes * kRun; present && column < call.value_dim;
       column += kLanes * kRun) {
    const auto out = read_run<S, kRun>(call.out, row(call.out), column, call.value_dim);
    const auto dout =
        read_run<S, kRun>(call.dout, row(call.dout), column, call.value_dim);
#pragma unroll
    for (int i = 0; i < kRun; ++i) delta += out.at[i] * dout.at[i];
  }
  delta = sum_lanes(delta, kLanes);
  if (!present || threadIdx.x % kLanes != 0) return;
  if (call.dlse.data) delta -= load<S>(row(call.dlse));
  store(row(call.facts),
        QueryFacts<S>{load<S>(row(call.lse)), delta, call.keys.keys_of(batch, token)});
}

struct SpanArguments {
  Tensor spans;
  KeyRange keys;
  int q_len, key_tiles, tile_keys;
};

// With range arrays, finding the queries that see a tile of keys takes a scan. One warp
// does it here, so that not every head's block has to.
__global__ void find_query_spans(const __grid_constant__ SpanArguments call) {
  unsigned batch = blockIdx.x;
  const int tile = peel(batch, call.key_tiles), first = tile * call.tile_keys;
  const Span queries =
      call.keys.queries_seeing(batch, {first, first + call.tile_keys}, {0, call.q_len});
  if (lane_id() == 0) store(call.spans.row(batch, 0, tile), queries);
}

struct SumArguments {
  Tensor parts, out;
  int64 threads;
  int heads, kv_len, dim, splits;
};

// Adds up, in order, what the blocks that shared a group's heads found.
template <class S>
__global__ void sum_splits(const __grid_constant__ SumArguments call) {
  constexpr int kRun = 4;
  uint64 index = grid_thread_id();
  if (index >= call.threads) return;
  const int column = peel(index, ceil_div(call.dim, kRun)) * kRun;
  const int token = peel(index, call.kv_len), head = peel(index, call.heads);
  Run<S, kRun> sums = {};
  for (int split = 0; split < call.splits; ++split) {
    const char* row = call.parts.row(index * call.splits + split, head, token);
    const auto part = read_stored_run<S, kRun>(call.parts, row, column, call.dim);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums.at[i] += part.at[i];
  }
  write_run(call.out, call.out.row(index, head, token), column, call.dim, sums);
}
