// The forward pass, shared by dense and sparse attention.
#pragma once

#include "long_sum.cuh"
#include "products.cuh"
#include "queries.cuh"
#include "softmax.cuh"

// With several splits, each writes a result over its own keys to batch row
// `batch * splits + split` of out, and its PartialSoftmax in place of lse. merge.cu
// combines them.
struct ForwardJob {
  Tensor q, k, v, out, lse, sinks;
  Shape shape;
  int row_tiles;
  int slices;  // blocks that share the columns of v
  int splits;  // blocks that share the keys
};

// Blocks that read the same keys are neighbours, so that they meet in the L2 cache.
struct ForwardBlock {
  int slice, row_tile, split, kv_head, batch;

  DEVICE explicit ForwardBlock(const ForwardJob& job) {
    unsigned index = blockIdx.x;
    slice = peel(index, job.slices);
    // The last queries see the most keys when causal. Long blocks should start first.
    row_tile = job.row_tiles - 1 - peel(index, job.row_tiles);
    split = peel(index, job.splits);
    kv_head = peel(index, job.shape.kv_heads);
    batch = index;
  }
};

template <class Tiles, class Keys>
struct ForwardShared {
  using T = typename Tiles::Element;

  Tile<T, Tiles::kRows, Tiles::kWidth> q;
  Tile<T, Tiles::kStep, Tiles::kWidth> k[2];
  Tile<T, Tiles::kStep, Tiles::kValueWidth> v[2];
  Overflow<Tiles> overflow;
  typename Keys::Shared keys;
};

// One of `parts` nearly equal parts of a span. All but the last are whole steps.
DEVICE Span part_of(Span span, int part, int parts, int step) {
  if (span.empty()) return {0, 0};
  const int length = ceil_div(ceil_div(span.stop - span.start, step), parts) * step;
  const int start = span.start + part * length;
  return span.intersect({start, start + length});
}

template <class Tiles, class Softmax, class Sums>
DEVICE void write_results(const ForwardJob& job, const Destination<QueryRows>& to,
                          const Softmax& softmax, Sums& sums) {
  using S = typename Sums::Element;
  const QueryRows& queries = to.row_at;
#pragma unroll
  for (int r = 0; r < Sums::kLaneRows; ++r) {
    const int row = sums.row(r);
    const PartialSoftmax<S> partial = softmax.finish(r);
    const Normaliser<S> normalise(partial, sink_of<S>(job.sinks, queries.head(row)));
#pragma unroll
    for (int c = 0; c < Sums::kLaneColumns; ++c)
      sums.at[r][c] = normalise(sums.at[r][c]);
    if (job.lse.data && queries.has(row) && to.first_column == 0 &&
        lane_id() % kQuad == 0) {
      char* place = queries(job.lse, row).address;
      job.splits > 1 ? store(place, partial) : store(place, normalise.lse);
    }
  }
  store_fragment<Tiles>(sums, to);
}

// `keys` gives the range to loop over (span) and the addresses of k and v (rows), and
// turns q . k into logits (score, pending_scale). If kMayDrop, it applies dropout too.
template <class Tiles, class Keys>
DEVICE void attend(const ForwardJob& job, const ForwardBlock& block,
                   const QueryRows& queries, const Keys& keys,
                   ForwardShared<Tiles, Keys>& shared) {
  using S = Acc<typename Tiles::Element>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  const Shape& shape = job.shape;
  const Span span = part_of(keys.span(), block.split, job.splits, kStep);

  const auto fetch = [&](int first, int stage) {
    if (first >= span.stop) return;
    const auto rows = keys.rows({first, span.stop});
    load_tile<kThreads>(shared.k[stage], job.k, 0, shape.head_dim, rows);
    load_tile<kThreads>(shared.v[stage], job.v, block.slice * Tiles::kValueWidth,
                        shape.value_dim, rows);
  };
  load_tile<kThreads>(shared.q, job.q, 0, shape.head_dim, queries);
  fetch(span.start, 0);
  await_tiles();

  const LeftRows<decltype(shared.q), Tiles::kWarpRows, Tiles::kHold> q(shared.q);
  Fragment<S, Tiles::kWarpRows, Tiles::kValueWidth> sums;
  OnlineSoftmax<S, Tiles::kWarpRows / 8> softmax(keys.pending_scale());
  // Computed on demand, because a variable would hold registers throughout the loop.
  const auto destination = [&]() -> Destination<QueryRows> {
    QueryRows rows = queries;
    rows.batch = block.batch * job.splits + block.split;
    return {job.out, block.slice * Tiles::kValueWidth, shape.value_dim, rows};
  };
  LongSum<Tiles> long_sum;
  for (int first = span.start, stage = 0; first < span.stop;
       first += kStep, stage ^= 1) {
    fetch(first + kStep, stage ^ 1);
    Fragment<S, Tiles::kWarpRows, kStep> logits;
    add_row_products(logits, q, shared.k[stage]);
    shared.overflow.add(logits, job.q, queries, job.k, keys.rows({first, span.stop}), 0,
                        shape.head_dim);
    keys.score(logits, first, shared.v[stage], [](int, int, S) {});
    softmax.step(logits, sums);
    if constexpr (Keys::kMayDrop) keys.kept(first).zero_dropped(logits);
    add_weighted_rows(sums, logits, shared.v[stage]);
    if (long_sum.step()) {
      long_sum.save(sums, destination(), softmax.rescale());
      softmax.save();
    }
    await_tiles();
  }
  if (long_sum.has_segments()) {
    long_sum.restore(sums, destination(), softmax.rescale());
    softmax.restore();
  }
  if constexpr (Keys::kMayDrop) {
    sums.for_each([&](int, int, S& x) { x *= keys.dropout_factor(); });
  }
  write_results<Tiles>(job, destination(), softmax, sums);
}
