// The gradients of attention. Every sum has one owner and a fixed order, so there are
// no atomics; the price is that the dq and the dk/dv kernel both recompute the weights.
#include "long_sum.cuh"
#include "products.cuh"
#include "refinement.cuh"

struct BackwardJob {
  BackwardInputs inputs;
  Tensor lse;
  Tensor spans;  // from find_query_spans, if there are range arrays
  Tensor dq, dk, dv;
  int row_tiles;
  int slices;  // blocks that share the gradients' columns
  int splits;  // blocks that share a group's heads, with a batch row of dk and dv each
};

// The columns of a gradient that a block owns, and of the tiles it needs for them.
template <class Tiles, int kTileWidth>
struct Slice {
  static constexpr int kWidth = kTileWidth / Tiles::kCuts;
  int index;

  DEVICE int first() const { return index * kWidth; }
  DEVICE int first_of_tile() const {
    return Tiles::kWide ? index / Tiles::kCuts * kTileWidth : 0;
  }
  DEVICE int first_in_tile() const { return index % Tiles::kCuts * kWidth; }
};

// A row with no visible logit gets zeros, even if 0 * NaN has reached its sums.
template <class Sums, class S>
DEVICE void finish_gradient(Sums& sums, S scale, unsigned live_rows) {
  live_rows = or_lanes(live_rows, kQuad);
  sums.for_each([&](int r, int, S& x) { x = live_rows >> r & 1 ? x * scale : 0; });
}

// Queries are resident and keys stream past, as in the forward pass. If a query has a
// coarse lse, they do so twice, and the first pass only refines it.
template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention_dq(const __grid_constant__ BackwardJob job) {
  using T = typename Tiles::Element;
  using S = Acc<T>;
  using Keys = RangedKeys<Tiles, kVariant>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  struct Shared {
    Tile<T, Tiles::kRows, Tiles::kWidth> q;
    Tile<T, Tiles::kRows, Tiles::kValueWidth> dout;
    Tile<T, kStep, Tiles::kWidth> k[2];
    Tile<T, kStep, Tiles::kValueWidth> v[2];
    Overflow<Tiles> overflow;
    typename Keys::Shared keys;
    ResidentStats<Tiles> stats;
  };
  Shared& shared = Tiles::template shared<Shared>();
  const BackwardInputs& in = job.inputs;
  const Shape& shape = in.shape;

  unsigned index = blockIdx.x;
  const Slice<Tiles, Tiles::kWidth> slice = {peel(index, job.slices)};
  const int row_tile = job.row_tiles - 1 - peel(index, job.row_tiles);
  const int kv_head = peel(index, shape.kv_heads), held = slice.first_of_tile();
  const QueryRows queries = {int(index),
                             kv_head,
                             shape.group,
                             {row_tile * Tiles::kRows, shape.q_len * shape.group}};
  const Keys keys(in.scoring, queries, shared.keys);
  const Span span = keys.span();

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
    const bool turning = refining && first + kStep >= span.stop;
    const int next = turning ? span.start : first + kStep;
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

template <class Tiles>
struct KeyGradientShared {
  using T = typename Tiles::Element;

  Tile<T, Tiles::kRows, Tiles::kWidth> k;
  Tile<T, Tiles::kRows, Tiles::kValueWidth> v;
  Tile<T, Tiles::kStep, Tiles::kWidth> q[2];
  Tile<T, Tiles::kStep, Tiles::kValueWidth> dout[2];
  Overflow<Tiles> overflow;
  GapFilter<Tiles> gaps;
  RowStats<Acc<T>> row_stats[2][Tiles::kStep];
  Acc<T> shifts[2][Tiles::kStep];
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

// Keys are resident, and the queries that see them stream past, one head after another.
template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention_dkdv(const __grid_constant__ BackwardJob job) {
  using S = Acc<typename Tiles::Element>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  static_assert(kStep <= kThreads, "a thread fetches one query's RowStats");
  auto& shared = Tiles::template shared<KeyGradientShared<Tiles>>();
  const BackwardInputs& in = job.inputs;
  const Shape& shape = in.shape;

  unsigned index = blockIdx.x;
  const Slice<Tiles, Tiles::kWidth> k_slice = {peel(index, job.slices)};
  const Slice<Tiles, Tiles::kValueWidth> v_slice = {k_slice.index};
  const int tile = peel(index, job.row_tiles), split = peel(index, job.splits);
  const int kv_head = peel(index, shape.kv_heads), batch = index;
  const int first_key = tile * Tiles::kRows, held = k_slice.first_of_tile();
  const TokenRows keys = {batch, kv_head, {first_key, shape.kv_len}};
  const Span span = uniform(
      job.spans.data ? load<Span>(job.spans.row(batch, 0, tile))
                     : in.scoring.keys.queries_in_band(
                           {first_key, first_key + Tiles::kRows}, {0, shape.q_len}));
  const int heads = shape.group / job.splits;
  TokenRows next = {batch, kv_head * shape.group + split * heads, span};
  const int head_stop = span.empty() ? next.head : next.head + heads;
  const bool refined = __any_sync(kAllLanes, in.refinement.flag(batch));

  const auto fetch = [&](int stage) {
    if (next.head >= head_stop) return;
    load_tile<kThreads>(shared.q[stage], in.q, held, shape.head_dim, next);
    load_tile<kThreads>(shared.dout[stage], in.dout, held, shape.value_dim, next);
    fetch_row_stats<kStep>(shared.row_stats[stage], in.row_stats, next);
    if (refined && threadIdx.x < kStep)
      shared.shifts[stage][threadIdx.x] = in.refinement.shift<S>(next, threadIdx.x);
  };
  load_tile<kThreads>(shared.k, in.k, held, shape.head_dim, keys);
  load_tile<kThreads>(shared.v, in.v, held, shape.value_dim, keys);
  fetch(0);
  await_tiles();

  const LeftRows<decltype(shared.k), Tiles::kWarpRows, Tiles::kHold> k(shared.k);
  const LeftRows<decltype(shared.v), Tiles::kWarpRows, Tiles::kHold> v(shared.v);
  Fragment<S, Tiles::kWarpRows, k_slice.kWidth> dk;
  Fragment<S, Tiles::kWarpRows, v_slice.kWidth> dv;
  // Destinations found ahead of the loop would hold registers throughout it.
  const auto for_dk_and_dv = [&](auto body) {
    const TokenRows rows = {batch * job.splits + split, kv_head, keys.tokens};
    body(dk, Destination<TokenRows>{job.dk, k_slice.first(), shape.head_dim, rows});
    body(dv, Destination<TokenRows>{job.dv, v_slice.first(), shape.value_dim, rows});
  };
  LongSum<Tiles> long_sum;
  unsigned live_rows = 0;
  for (int stage = 0; next.head < head_stop; stage ^= 1) {
    const TokenRows queries = next;
    next.tokens.start += kStep;
    if (next.tokens.empty()) next = {batch, next.head + 1, span};
    fetch(stage ^ 1);
    const auto* row_stats = shared.row_stats[stage];
    Logits logits, dlogits;
    add_row_products(logits, k, shared.q[stage]);
    add_row_products(dlogits, v, shared.dout[stage]);
    shared.overflow.add(logits, in.k, keys, in.q, queries, held, shape.head_dim);
    shared.overflow.add(dlogits, in.v, keys, in.dout, queries, held, shape.value_dim);
    const auto coordinates = [&](int r, int c) -> Coordinates {
      const int key = first_key + Logits::row(r), column = Logits::column(c);
      const Span visible = row_stats[column].keys;
      return {batch, queries.head, queries.tokens.start + column, key,
              visible.has(key)};
    };
    const KeptWeights<kVariant, kKeyRows, Logits> kept(in.scoring.dropout, coordinates);
    kept.apply_to_gradients(dlogits);
    dlogits.for_each(
        [&](int, int c, S& x) { x -= row_stats[dlogits.column(c)].delta; });
    const bool edge = is_edge<kVariant, kStep>(in.scoring, row_stats,
                                               {first_key, first_key + Tiles::kRows});
    score<kVariant, kKeyRows>(
        logits, in.scoring, coordinates, edge,
        [&](int r, int c, S derivative) { dlogits.at[r][c] *= derivative; },
        [&] { shared.gaps.clear_unseen(logits, shared.q[stage], shared.dout[stage]); });
    const S scale = subtract_shifts(
        logits, pending_scale<kVariant, S>(in.scoring), refined,
        [&](int, int c) { return shared.shifts[stage][logits.column(c)]; });
    live_rows |= differentiate(logits, dlogits, scale, edge, [&](int, int c) {
      return row_stats[logits.column(c)].lse;
    });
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
