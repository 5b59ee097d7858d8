// The gradients of sparse attention, by teams. All three of their kernels find a logit
// by the same steps, and so to the same bits.
#include "refinement.cuh"
#include "softmax.cuh"
#include "sparse_gradients.cuh"
#include "teams.cuh"

struct NeighborBackwardJob {
  SparseBackwardJob sparse;
  Teams teams;
};

// A team holds a query, and goes through its list: twice, if its warp has a coarse lse.
template <class S>
__global__ void neighbor_dq(const __grid_constant__ NeighborBackwardJob job) {
  const BackwardInputs& in = job.sparse.backward.inputs;
  const Tensor &dq = job.sparse.backward.dq, &dlogits = job.sparse.dlogits;
  const Shape& shape = in.shape;
  const int slots = job.sparse.lists.slots;
  const Team<S> team(job.teams);
  const TeamQuery<S> query(team.index, shape, in.scoring, job.sparse.lists);
  const auto q = team.read(in.q, query.row(in.q), shape.head_dim);
  const auto dout = team.read(in.dout, query.row(in.dout), shape.value_dim);
  auto& stats = *reinterpret_cast<RowStats<S>*>(query.row(in.row_stats).address);
  const S delta = stats.delta;
  Refined<S> refined = {load<S>(query.row(job.sparse.backward.lse).address), 0, false};

  if (__any_sync(kAllLanes, is_coarse(refined.lse))) {
    PartialSoftmax<S> softmax = {-infinity<S>(), 0};
    for (int i = 0; i < slots; ++i) {
      const auto slot = query.slot(i);
      const auto k = team.read(in.k, query.row(in.k, slot), shape.head_dim);
      const S logit = slot.addend.logit(team.dot(q, k), in.scoring);
      if (logit > softmax.row_max) softmax.raise(logit);
      if (!is_hidden(logit)) softmax.add(logit);
    }
    refined = refine_lse(refined.lse, softmax.row_max, softmax.row_sum);
    if (refined.agrees && team.leads()) {
      stats.lse = refined.lse;
      store(query.row(in.refinement.shifts).address, refined.shift);
      in.refinement.flag(query.batch) = true;
    }
  }

  typename Team<S>::Columns sums = {};
  for (int i = 0; i < slots; ++i) {
    const auto slot = query.slot(i);
    const auto k = team.read(in.k, query.row(in.k, slot), shape.head_dim);
    const auto v = team.read(in.v, query.row(in.v, slot), shape.value_dim);
    const S logit = slot.addend.logit(team.dot(q, k), in.scoring);
    const S weight = natural_exp(logit - refined.shift - refined.lse);
    const S dweight = team.dot(dout, v);
    const S dlogit = is_hidden(logit) ? 0 : weight * (dweight - delta);
    add_multiple(sums, dlogit, k);
    if (dlogits.data && team.leads())
      store(query.row(dlogits).address + i * dlogits.dim_stride, dlogit);
  }
  team.write(dq, query.row(dq).address, shape.head_dim,
             times(sums, S(in.scoring.scale)));
}

// A team holds a key, and goes through its listings, or one piece of them.
template <class S>
__global__ void neighbor_dkdv(const __grid_constant__ NeighborBackwardJob job) {
  const SparseBackwardJob& sparse = job.sparse;
  const BackwardInputs& in = sparse.backward.inputs;
  const Shape& shape = in.shape;
  const Team<S> team(job.teams);
  uint64 index = team.index;
  const int worker = peel(index, sparse.listings.pieces + shape.kv_len);
  const int kv_head = peel(index, shape.kv_heads), batch = index;
  const Duty duty = sparse.listings.duty_of(batch, kv_head, worker, shape.kv_len);
  const int key = duty.key_block, rows = sparse.count_rows(duty);
  const auto k =
      team.read(in.k, {in.k.row(batch, kv_head, key), rows > 0}, shape.head_dim);
  const auto v =
      team.read(in.v, {in.v.row(batch, kv_head, key), rows > 0}, shape.value_dim);
  const bool refined = in.refinement.flag(batch);

  typename Team<S>::Columns dk = {}, dv = {};
  for (int row = 0, most = max_lanes(rows); row < most; ++row) {
    Coordinates at = sparse.query_of(duty, batch, kv_head, row);
    const auto address = [&](const Tensor& x) {
      return x.row(batch, at.head, at.query);
    };
    const auto stats =
        at.in_range ? load<RowStats<S>>(address(in.row_stats)) : RowStats<S>{};
    at.in_range = stats.keys.has(key);
    const auto addend = Addend<S>::of(in.scoring, at);
    const bool sees = !is_hidden(addend.value);
    const S shift = refined && sees ? load<S>(address(in.refinement.shifts)) : 0;
    const auto q = team.read(in.q, {address(in.q), sees}, shape.head_dim);
    const auto dout = team.read(in.dout, {address(in.dout), sees}, shape.value_dim);
    const S logit = addend.logit(team.dot(q, k), in.scoring),
            dweight = team.dot(dout, v);
    if (is_hidden(logit)) continue;
    const S weight = natural_exp(logit - shift - stats.lse);
    add_multiple(dv, weight, dout);
    add_multiple(dk, weight * (dweight - stats.delta), q);
  }
  if (key < 0) return;
  const auto write = [&](const Tensor& to, int dim, const auto& sums) {
    team.write(to, to.row(batch, kv_head, sparse.row_of(duty, key)), dim, sums);
  };
  write(sparse.dk_of(duty), shape.head_dim, times(dk, S(in.scoring.scale)));
  write(sparse.dv_of(duty), shape.value_dim, dv);
}
