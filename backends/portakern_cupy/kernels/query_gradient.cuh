// The loop that finds dq, shared by dense and sparse attention.
#pragma once

#include "long_sum.cuh"
#include "products.cuh"
#include "refinement.cuh"

struct QueryGradientBlock {
  int slice, row_tile, kv_head, batch;

  DEVICE explicit QueryGradientBlock(const BackwardJob& job) {
    unsigned index = blockIdx.x;
    slice = peel(index, job.slices);
    row_tile = job.row_tiles - 1 - peel(index, job.row_tiles);
    kv_head = peel(index, job.inputs.shape.kv_heads);
    batch = index;
  }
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

  const auto fetch = [&](int first, int stage) {
    if (first >= span.stop) return;
    const auto rows = keys.rows({first, span.stop});
    load_tile<kThreads>(shared.k[stage], in.k, held, shape.head_dim, rows);
    load_tile<kThreads>(shared.v[stage], in.v, held, shape.value_dim, rows);
  };
  load_tile<kThreads>(shared.q, in.q, held, shape.head_dim, queries);
  load_tile<kThreads>(shared.dout, in.dout, held, shape.value_dim, queries);
  fetch(span.start, 0);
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
  for (int first = span.start, stage = 0; first < span.stop; stage ^= 1) {
    const int following = keys.skip({first + kStep, span.stop});
    const bool turning = refining && following >= span.stop;
    const int next = turning ? span.start : following;
    fetch(next, stage ^ 1);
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
      shared.stats.add(logits, keys.pending_scale(), first == span.start);
      if (turning) shared.stats.refine(job.lse, in, queries, slice.index == 0);
      refining = !turning;
    } else {
      const S scale =
          subtract_shifts(logits, keys.pending_scale(), coarse,
                          [&](int r, int) { return shared.stats.of(r).shift; });
      live_rows |= differentiate(logits, dlogits, scale, keys.is_edge(first),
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
