// The loop that finds dq, shared by dense and sparse attention.
#pragma once

#include "block_order.cuh"
#include "long_sum.cuh"
#include "products.cuh"
#include "refinement.cuh"

struct QueryGradientBlock : BlockPlace {
  int row_tile;

  DEVICE QueryGradientBlock(const BackwardJob& job, bool uneven)
      : BlockPlace(job.inputs.shape, job.slices, job.row_tiles, 1, uneven),
        row_tile(job.row_tiles - 1 - rank) {}
};

template <class Tiles, class Keys>
struct QueryGradientShared {
  using T = typename Tiles::Element;

  Tile<T, Tiles::kRows, Tiles::kWidth> q;
  Tile<T, Tiles::kRows, Tiles::kValueWidth> dout;
  Tile<T, Tiles::kStep, Tiles::kWidth> k[2];
  Tile<T, Tiles::kStep, Tiles::kValueWidth> v[2];
  Overflow<Tiles> overflow;
  typename Keys::Shared keys;
  ResidentStats<Tiles> stats;
};

// Queries are resident and keys stream past, as in the forward pass. If a query has a
// coarse lse, they do so twice, and the first pass only refines it.
// on_dlogits(dlogits, first) is shown each tile of the logits' gradient.
template <class Tiles, class Keys, class OnDlogits>
DEVICE void find_dq(const BackwardJob& job, int slice_index, const QueryRows& queries,
                    const Keys& keys, QueryGradientShared<Tiles, Keys>& shared,
                    OnDlogits on_dlogits) {
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  const BackwardInputs& in = job.inputs;
  const Shape& shape = in.shape;
  const Slice<Tiles, Tiles::kWidth> slice = {slice_index};
  const int held = slice.first_of_tile();
  const Span span = {keys.skip(keys.span()), keys.span().stop};

  const Sources<Tiles> sources = {shared.k, shared.v};
  const auto fetch = [&](int first, int stage, bool has_sources) {
    if (first >= span.stop) return;
    const auto rows = keys.rows({first, span.stop});
    if (has_sources && sources.fill(stage, rows)) return;
    load_tile<kThreads>(shared.k[stage], in.k, held, shape.head_dim, rows);
    load_tile<kThreads>(shared.v[stage], in.v, held, shape.value_dim, rows);
  };
  load_tile<kThreads>(shared.q, in.q, held, shape.head_dim, queries);
  load_tile<kThreads>(shared.dout, in.dout, held, shape.value_dim, queries);
  fetch(span.start, 0, false);
  sources.set(in.k, held, in.v, held, queries.batch, queries.kv_head, shape);
  shared.stats.fetch(job.lse, in.row_stats, queries);
  await_tiles();

  const LeftRows<decltype(shared.q), Tiles::kWarpRows, Tiles::kHold> q(shared.q);
  const LeftRows<decltype(shared.dout), Tiles::kWarpRows, Tiles::kHold> dout(
      shared.dout);
  Fragment<S, Tiles::kWarpRows, slice.kWidth> dq;
  const Destination<QueryRows> to = {job.dq, slice.first(), shape.head_dim, queries};
  LongSum<Tiles> long_sum;
  unsigned live_rows = 0;
  const bool coarse = shared.stats.any_coarse();
  bool refining = coarse;
  // Without the broadcast, each step would round the double again.
  const S pending_scale =
      Keys::kScaleIsPending ? __shfl_sync(kAllLanes, keys.pending_scale(), 0) : S(1);
  for (int first = span.start, stage = 0; first < span.stop; stage ^= 1) {
    const int following = keys.skip({first + kStep, span.stop});
    const bool turning = refining && following >= span.stop;
    const int next = turning ? span.start : following;
    fetch(next, stage ^ 1, true);
    const auto rows = keys.rows({first, span.stop});
    Logits logits, dlogits;
    add_row_products(logits, q, shared.k[stage]);
    add_row_products(dlogits, dout, shared.v[stage]);
    shared.overflow.add(logits, in.q, queries, in.k, rows, held, shape.head_dim);
    shared.overflow.add(dlogits, in.dout, queries, in.v, rows, held, shape.value_dim);
    keys.kept(first).apply_to_gradients(dlogits);
    dlogits.for_each([&](int r, int, S& x) { x -= shared.stats.of(r).delta; });
    keys.score(logits, first, shared.k[stage],
               [&](int r, int c, S derivative) { dlogits.at[r][c] *= derivative; });
    if (refining) {
      shared.stats.add(logits, pending_scale, first == span.start);
      if (turning) shared.stats.refine(job.lse, in, queries, slice.index == 0);
      refining = !turning;
    } else {
      const S scale = subtract_shifts(logits, pending_scale, coarse, [&](int r, int) {
        return shared.stats.of(r).shift;
      });
      differentiate(logits, dlogits, scale, keys.is_edge(first), live_rows,
                    [&](int r, int) { return shared.stats.of(r).lse; });
      on_dlogits(dlogits, first);
      add_weighted_rows(dq, dlogits, shared.k[stage], slice.first_in_tile());
      if (long_sum.step()) long_sum.save(dq, to);
    }
    first = next;
    await_tiles();
  }
  if (long_sum.has_segments()) long_sum.restore(dq, to);
  finish_gradient(dq, S(in.scoring.scale), live_rows);
  store_fragment<Tiles>(dq, to);
}
