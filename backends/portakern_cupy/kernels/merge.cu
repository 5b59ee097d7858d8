// Combines the results of blocks that split the keys between them, through their lse.
#include "softmax.cuh"

struct MergeArguments {
  Tensor parts, part_lse;  // batch row `batch * splits + split`, in the sum type
  Tensor out, lse, sinks;
  int64 warps;
  int heads, q_len, value_dim, splits;
};

// A warp takes 16 columns of a row, and its eight quads every eighth split: there are
// few rows and many splits, so one loop over all splits would wait on each load.
template <class S>
__global__ void merge_splits(const __grid_constant__ MergeArguments call) {
  constexpr int kRun = 4, kQuads = kWarpSize / kQuad;
  uint64 index = grid_thread_id() / kWarpSize;
  if (index >= call.warps) return;
  const int strip = peel(index, ceil_div(call.value_dim, kQuad * kRun));
  const int token = peel(index, call.q_len), head = peel(index, call.heads);
  const int64 batch = index, first_part = batch * call.splits;
  const int lane = lane_id(), column = (strip * kQuad + lane % kQuad) * kRun;
  const auto lse_of = [&](int split) {
    return load<S>(call.part_lse.row(first_part + split, head, token));
  };

  S peak = -infinity<S>();
  for (int split = lane; split < call.splits; split += kWarpSize) {
    peak = max(peak, lse_of(split));
  }
  peak = max_lanes(peak);

  S total = 0;
  Run<S, kRun> sums = {};
#pragma unroll 4
  for (int split = lane / kQuad; split < call.splits; split += kQuads) {
    const S weight = natural_exp(lse_of(split) - (peak == -infinity<S>() ? 0 : peak));
    const auto part = read_stored_run<S, kRun>(
        call.parts, call.parts.row(first_part + split, head, token), column,
        call.value_dim);
    total += weight;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums.at[i] += weight * part.at[i];
  }

  const Normaliser<S> normalise(peak, sum_lanes(total, kWarpSize, kQuad),
                                sink_of<S>(call.sinks, head));
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    sums.at[i] = normalise(sum_lanes(sums.at[i], kWarpSize, kQuad));
  }
  if (lane < kQuad) {
    write_run(call.out, call.out.row(batch, head, token), column, call.value_dim, sums);
  }
  if (call.lse.data && strip == 0 && lane == 0) {
    store(call.lse.row(batch, head, token), normalise.lse);
  }
}
