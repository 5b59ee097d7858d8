// The loop that finds dk and dv, shared by dense and sparse attention.
#pragma once

#include "gradients.cuh"
#include "long_sum.cuh"
#include "products.cuh"
#include "queries.cuh"

template <class Tiles, class Queries>
struct KeyGradientShared {
  using T = typename Tiles::Element;

  Tile<T, Tiles::kRows, Tiles::kWidth> k;
  Tile<T, Tiles::kRows, Tiles::kValueWidth> v;
  Tile<T, Tiles::kStep, Tiles::kWidth> q[2];
  Tile<T, Tiles::kStep, Tiles::kValueWidth> dout[2];
  Overflow<Tiles> overflow;
  Acc<T> scale;  // Otherwise each step would round the double again.
  GapFilter<Tiles> gaps;
  RowStats<Acc<T>> row_stats[2][Tiles::kStep];
  Acc<T> shifts[2][Tiles::kStep];
  typename Queries::Shared queries;
};

// Whether an array or a range may hide one of `keys` from one of a tile's queries.
template <Variant kVariant, int kQueries, class S>
DEVICE bool is_edge(const Scoring& scoring, const RowStats<S>* row_stats, Span keys) {
  bool edge = scoring.has_pairs<kVariant>();
#pragma unroll
  for (int c = 0; c < kQueries; c += kWarpSize / 2) {
    // Two lanes share a query. With one each, their reads would conflict in the banks.
    const Span visible = row_stats[c + lane_id() / 2].keys;
    edge |= !visible.covers(keys);
  }
  return __any_sync(kAllLanes, edge);
}

struct KeyGradientRows {
  const Tensor &dk, &dv;
  TokenRows rows;
};

// Keys are resident, and the queries that see them stream past. `stream` gives the next
// tile of those (has_rows, rows, advance) and turns q . k into logits (score).
// advance() says whether the head stays the same. destination() gives KeyGradientRows.
template <class Tiles, Variant kVariant, class Queries, class FindDestination>
DEVICE void find_dk_and_dv(const BackwardInputs& in, int slice, const TokenRows& keys,
                           Queries& stream, KeyGradientShared<Tiles, Queries>& shared,
                           FindDestination destination) {
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  static_assert(kStep <= kThreads, "a thread fetches one query's RowStats");
  const Shape& shape = in.shape;
  const Slice<Tiles, Tiles::kWidth> k_slice = {slice};
  const Slice<Tiles, Tiles::kValueWidth> v_slice = {slice};
  const int batch = keys.batch, first_key = keys.tokens.start;
  const int held = k_slice.first_of_tile();
  const bool refined = __any_sync(kAllLanes, in.refinement.flag(batch));

  const Sources<Tiles> sources = {shared.q, shared.dout};
  HeadStats& head_stats = sources.template spare<HeadStats>();
  const auto fetch = [&](int stage, bool new_head) {
    if (!stream.has_rows()) return;
    const auto next = stream.rows();
    load_tile<kThreads>(shared.q[stage], in.q, held, shape.head_dim, next);
    load_tile<kThreads>(shared.dout[stage], in.dout, held, shape.value_dim, next);
    fetch_row_stats<kStep>(shared.row_stats[stage], in.row_stats, next);
    if (refined && threadIdx.x < kStep)
      shared.shifts[stage][threadIdx.x] = in.refinement.shift<S>(next, threadIdx.x);
    if constexpr (kSame<decltype(next), const TokenRows>) {
      if (!new_head) return;
      // Shifts come only this way.
      sources.set(in.q, held, in.dout, held, batch, next.head, shape, !refined);
      if (threadIdx.x == 0) head_stats = HeadStats::of(in.row_stats, batch, next.head);
    }
  };
  const auto fetch_from_sources = [&](int stage) {
    const auto next = stream.rows();
    if (!sources.fill(stage, next)) return false;
    const HeadStats stats = head_stats;
    fetch_row_stats<kStep>(shared.row_stats[stage], in.row_stats,
                           [&](auto&, int r) { return stats.row(next.token_at(r)); });
    return true;
  };
  load_tile<kThreads>(shared.k, in.k, held, shape.head_dim, keys);
  load_tile<kThreads>(shared.v, in.v, held, shape.value_dim, keys);
  fetch(0, true);
  if (threadIdx.x == 0) shared.scale = pending_scale<kVariant, S>(in.scoring);
  await_tiles();

  const LeftRows<decltype(shared.k), Tiles::kWarpRows, Tiles::kHold> k(shared.k);
  const LeftRows<decltype(shared.v), Tiles::kWarpRows, Tiles::kHold> v(shared.v);
  Fragment<S, Tiles::kWarpRows, k_slice.kWidth> dk;
  Fragment<S, Tiles::kWarpRows, v_slice.kWidth> dv;
  // Destinations found ahead of the loop would hold registers throughout it.
  const auto for_dk_and_dv = [&](auto body) {
    const KeyGradientRows to = destination();
    body(dk, Destination<TokenRows>{to.dk, k_slice.first(), shape.head_dim, to.rows});
    body(dv, Destination<TokenRows>{to.dv, v_slice.first(), shape.value_dim, to.rows});
  };
  LongSum<Tiles> long_sum;
  unsigned live_rows = 0;
  for (int stage = 0; stream.has_rows(); stage ^= 1) {
    const auto queries = stream.rows();
    const bool same_head = stream.advance();
    if (!(same_head && fetch_from_sources(stage ^ 1))) fetch(stage ^ 1, !same_head);
    const auto* row_stats = shared.row_stats[stage];
    Logits logits, dlogits;
    add_row_products(logits, k, shared.q[stage]);
    add_row_products(dlogits, v, shared.dout[stage]);
    shared.overflow.add(logits, in.k, keys, in.q, queries, held, shape.head_dim);
    shared.overflow.add(dlogits, in.v, keys, in.dout, queries, held, shape.value_dim);
    const auto coordinates = [&](int r, int c) -> Coordinates {
      const int key = first_key + Logits::row(r), column = Logits::column(c);
      const Span visible = row_stats[column].keys;
      return {batch, queries.head_at(column), queries.token_at(column), key,
              visible.has(key)};
    };
    const KeptWeights<kVariant, kKeyRows, Logits> kept(in.scoring.dropout, coordinates);
    kept.apply_to_gradients(dlogits);
    dlogits.for_each(
        [&](int, int c, S& x) { x -= row_stats[dlogits.column(c)].delta; });
    const bool edge = is_edge<kVariant, kStep>(in.scoring, row_stats,
                                               {first_key, first_key + Tiles::kRows});
    stream.score(
        logits, queries, coordinates, edge,
        [&](int r, int c, S derivative) { dlogits.at[r][c] *= derivative; },
        [&] { shared.gaps.clear_unseen(logits, shared.q[stage], shared.dout[stage]); });
    const S scale = subtract_shifts(
        logits, kVariant == kPlain ? shared.scale : S(1), refined,
        [&](int, int c) { return shared.shifts[stage][logits.column(c)]; });
    differentiate(logits, dlogits, scale, edge, live_rows,
                  [&](int, int c) { return row_stats[logits.column(c)].lse; });
    kept.zero_dropped(logits);
    add_weighted_rows(dv, logits, shared.dout[stage], v_slice.first_in_tile());
    add_weighted_rows(dk, dlogits, shared.q[stage], k_slice.first_in_tile());
    if (long_sum.step()) {
      for_dk_and_dv([&](auto& sums, auto to) { long_sum.save(sums, to); });
    }
    await_tiles();
  }
  if (long_sum.has_segments()) {
    for_dk_and_dv([&](auto& sums, auto to) { long_sum.restore(sums, to); });
  }
  finish_gradient(dk, S(in.scoring.scale), live_rows);
  finish_gradient(dv, dropout_factor<kVariant, S>(in.scoring.dropout), live_rows);
  for_dk_and_dv([](auto& sums, auto to) { store_fragment<Tiles>(sums, to); });
}
