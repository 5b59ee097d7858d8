// Combines the results of blocks that split the keys between them.
#include "softmax.cuh"
#include "tile_plan.cuh"

struct MergeJob {
  Tensor parts, softmaxes;  // batch row `batch * splits + split`, in the Acc type
  Tensor out, lse, sinks;
  Tensor plans;  // They may leave the last splits unused.
  int64 warps;
  int heads, q_len, value_dim, splits;
};

// A warp takes 16 columns of a row, and its eight quads every eighth split: there are
// few rows and many splits, so one loop over all splits would wait on each load.
template <class S>
__global__ void merge_splits(const __grid_constant__ MergeJob job) {
  constexpr int kRun = 4, kQuads = kWarpSize / kQuad;
  uint64 index = grid_thread_id() / kWarpSize;
  if (index >= job.warps) return;
  const int strip = peel(index, ceil_div(job.value_dim, kQuad * kRun));
  const int token = peel(index, job.q_len), head = peel(index, job.heads);
  const int64 batch = index, first_part = batch * job.splits;
  const int splits =
      job.plans.data ? TilePlan::of(job.plans, batch).splits : job.splits;
  const int lane = lane_id(), column = (strip * kQuad + lane % kQuad) * kRun;
  const auto softmax_of = [&](int split) {
    return load<PartialSoftmax<S>>(job.softmaxes.row(first_part + split, head, token));
  };

  S row_max = -infinity<S>();
  for (int split = lane; split < splits; split += kWarpSize) {
    row_max = max(row_max, softmax_of(split).row_max);
  }
  row_max = max_lanes(row_max);

  const S base = row_max == -infinity<S>() ? 0 : row_max;
  S row_sum = 0;
  Run<S, kRun> sums = {};
#pragma unroll 4
  for (int split = lane / kQuad; split < splits; split += kQuads) {
    const PartialSoftmax<S> own = softmax_of(split);
    const S weight = own.row_sum * natural_exp(own.row_max - base);
    const auto part = read_stored_run<S, kRun>(
        job.parts, job.parts.row(first_part + split, head, token), column,
        job.value_dim);
    row_sum += weight;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums.at[i] += weight * part.at[i];
  }

  const Normaliser<S> normalise({row_max, sum_lanes(row_sum, kWarpSize, kQuad)},
                                sink_of<S>(job.sinks, head));
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    sums.at[i] = normalise(sum_lanes(sums.at[i], kWarpSize, kQuad));
  }
  if (lane < kQuad) {
    write_run(job.out, job.out.row(batch, head, token), column, job.value_dim, sums);
  }
  if (job.lse.data && strip == 0 && lane == 0) {
    store(job.lse.row(batch, head, token), normalise.lse);
  }
}
