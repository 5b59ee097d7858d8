// The forward pass of sparse attention, by teams.
#include "softmax.cuh"
#include "teams.cuh"

struct NeighborJob {
  Tensor q, k, v, out, lse, sinks;
  Shape shape;
  Scoring scoring;
  Lists lists;
  Teams teams;
};

template <class S>
__global__ void neighbor_attention(const __grid_constant__ NeighborJob job) {
  const Shape& shape = job.shape;
  const Team<S> team(job.teams);
  const TeamQuery<S> query(team.index, shape, job.scoring, job.lists);
  const auto q = team.read(job.q, query.row(job.q), shape.head_dim);
  typename Team<S>::Columns sums = {};
  PartialSoftmax<S> softmax = {-infinity<S>(), 0};
  for (int i = 0; i < job.lists.slots; ++i) {
    const auto slot = query.slot(i);
    const auto k = team.read(job.k, query.row(job.k, slot), shape.head_dim);
    const auto v = team.read(job.v, query.row(job.v, slot), shape.value_dim);
    const S logit = slot.addend.logit(team.dot(q, k), job.scoring);
    if (is_hidden(logit)) continue;
    if (logit > softmax.row_max) sums = times(sums, softmax.raise(logit));
    add_multiple(sums, softmax.add(logit), v);
  }
  const Normaliser<S> normalise(softmax, sink_of<S>(job.sinks, query.head));
#pragma unroll
  for (S& x : sums.at) x = normalise(x);
  team.write(job.out, query.row(job.out).address, shape.value_dim, sums);
  if (job.lse.data && team.leads()) store(query.row(job.lse).address, normalise.lse);
}
