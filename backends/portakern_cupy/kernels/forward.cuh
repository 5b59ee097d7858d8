// The forward pass, shared by dense and sparse attention.
#pragma once

#include "block_order.cuh"
#include "key_stream.cuh"
#include "long_sum.cuh"
#include "products.cuh"
#include "softmax.cuh"
#include "value_scales.cuh"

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

struct ForwardBlock : BlockPlace {
  int row_tile, splits;

  // The last queries see the most keys when causal.
  DEVICE ForwardBlock(const ForwardJob& job, bool uneven)
      : BlockPlace(job.shape, job.slices, job.row_tiles, job.splits, uneven),
        row_tile(job.row_tiles - 1 - rank),
        splits(job.splits) {}
};

template <class Tiles, class Keys, Access kAccess>
struct ForwardShared {
  using T = typename Tiles::Element;

  Tile<T, Tiles::kRows, Tiles::kWidth> q;
  typename KeyStream<Tiles, Keys, kAccess>::Shared stream;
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

// `keys` gives the range to loop over (span, skip), the addresses of k and v (rows) or,
// for a cache, their numbers (key_in), and turns q . k into logits (score,
// pending_scale). If kMayDrop, it applies dropout too.
template <class Tiles, class Keys, Access kAccess>
DEVICE void attend(const ForwardJob& job, const Cache& cache, const ForwardBlock& block,
                   const QueryRows& queries, const Keys& keys,
                   ForwardShared<Tiles, Keys, kAccess>& shared) {
  using S = Acc<typename Tiles::Element>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  const Shape& shape = job.shape;
  const Span part = part_of(keys.span(), block.split, block.splits, kStep);
  const Span span = {keys.skip(part), part.stop};
  const StreamSource source = {job.k,       job.v,         cache,       shape,
                               block.batch, block.kv_head, block.slice, span};
  KeyStream<Tiles, Keys, kAccess> stream(source, keys, shared.stream);
  load_tile<kThreads>(shared.q, job.q, 0, shape.head_dim, queries);
  stream.start();

  const LeftRows<decltype(shared.q), Tiles::kWarpRows, Tiles::kHold> q(shared.q);
  Fragment<S, Tiles::kWarpRows, Tiles::kValueWidth> sums;
  OnlineSoftmax<S, Tiles::kWarpRows / 8> softmax(keys.pending_scale());
  ValueScales<Tiles, kAccess> value_scales;
  // Computed on demand, because a variable would hold registers throughout the loop.
  const auto destination = [&]() -> Destination<QueryRows> {
    QueryRows rows = queries;
    rows.batch = block.batch * job.splits + block.split;
    return {job.out, block.slice * Tiles::kValueWidth, shape.value_dim, rows};
  };
  // A packed decoding step has rows for one warp. The others only fetch.
  const bool has_rows = kAccess == kDirect || Tiles::kWarps == 1 ||
                        __any_sync(kAllLanes, queries.has(sums.row(0)));
  LongSum<Tiles> long_sum;
  for (int first = span.start; first < span.stop; first = stream.following()) {
    stream.prefetch(first);
    Fragment<S, Tiles::kWarpRows, kStep> logits;
    if (has_rows) add_row_products(logits, q, stream.k());
    shared.overflow.add(logits, job.q, queries, as_stored<kAccess>(job.k),
                        stream.rows(first), 0, shape.head_dim);
    const auto holes = stream.finish_products(logits);
    keys.score(logits, first, stream.v(), [](int, int, S) {}, holes);
    if (has_rows) {
      softmax.step(logits, value_scales.rescaled(sums));
      if constexpr (Keys::kMayDrop) keys.kept(first).zero_dropped(logits);
      value_scales.apply(logits, stream.v(), sums);
      add_weighted_rows(sums, logits, stream.v());
    }
    if (long_sum.step()) {
      long_sum.save(sums, destination(), softmax.rescale());
      softmax.save();
    }
    stream.advance(first);
  }
  value_scales.finish(sums);
  if (long_sum.has_segments()) {
    long_sum.restore(sums, destination(), softmax.rescale());
    softmax.restore();
  }
  if constexpr (Keys::kMayDrop) {
    sums.for_each([&](int, int, S& x) { x *= keys.dropout_factor(); });
  }
  write_results<Tiles>(job, destination(), softmax, sums);
}
