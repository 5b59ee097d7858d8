// The gradients of attention. Every sum has one owner and a fixed order, so there are
// no atomics; the price is that the dq and the dk/dv kernel both recompute the weights.
#include "key_gradients.cuh"
#include "query_gradient.cuh"

template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention_dq(const __grid_constant__ BackwardJob job) {
  using Keys = RangedKeys<Tiles, kVariant>;
  auto& shared = Tiles::template shared<QueryGradientShared<Tiles, Keys>>();
  const Shape& shape = job.inputs.shape;
  const QueryGradientBlock block(job, job.inputs.scoring.keys.grows());
  const Span rows = {block.row_tile * Tiles::kRows, shape.q_len * shape.group};
  const QueryRows queries = {block.batch, block.kv_head, shape.group, rows};
  const Keys keys(job.inputs.scoring, queries, shared.keys);
  find_dq<Tiles>(job, block.slice, queries, keys, shared, [](auto&, int) {});
}

// The same span of queries in some heads, one head after another.
template <class Tiles, Variant kVariant>
class RangedQueries {
 public:
  struct Shared {};

  // All lanes call it.
  DEVICE RangedQueries(const Scoring& scoring, const TokenRows& keys, Span heads,
                       Span span)
      : scoring_(scoring), keys_(keys), span_(span) {
    span_.start = skip(span.start);
    next_ = {keys.batch, heads.start, span_};
    head_stop_ = span_.empty() ? heads.start : heads.stop;
  }

  DEVICE bool has_rows() const { return next_.head < head_stop_; }
  DEVICE TokenRows rows() const { return next_; }

  // Says whether the head stays the same.
  DEVICE bool advance() {
    next_.tokens.start = skip(next_.tokens.start + Tiles::kStep);
    if (!next_.tokens.empty()) return true;
    next_ = {keys_.batch, next_.head + 1, span_};
    return false;
  }

  template <class Logits, class... Rest>
  DEVICE void score(Logits& logits, const TokenRows&, Rest... rest) const {
    ::score<kVariant, kKeyRows>(logits, scoring_, rest...);
  }

 private:
  DEVICE int skip(int first) {
    if constexpr (kVariant != kPlain) {
      const Span tile = {keys_.tokens.start, keys_.tokens.start + Tiles::kRows};
      first = cells_.skip(scoring_.mask_cells, keys_.batch, keys_.head,
                          tile.intersect(keys_.tokens), {first, span_.stop});
    }
    return first;
  }

  const Scoring& scoring_;
  const TokenRows& keys_;
  Span span_;
  TokenRows next_;
  int head_stop_;
  CellWalk<kKeyRows, Tiles::kStep> cells_;
};

template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention_dkdv(const __grid_constant__ BackwardJob job) {
  using Queries = RangedQueries<Tiles, kVariant>;
  auto& shared = Tiles::template shared<KeyGradientShared<Tiles, Queries>>();
  const BackwardInputs& in = job.inputs;
  const Shape& shape = in.shape;

  // The first keys are seen by the most queries when causal.
  const BlockPlace block(shape, job.slices, job.row_tiles, job.splits,
                         in.scoring.keys.grows());
  const int tile = block.rank, split = block.split, kv_head = block.kv_head,
            batch = block.batch;
  const int first_key = tile * Tiles::kRows;
  const TokenRows keys = {batch, kv_head, {first_key, shape.kv_len}};
  const Span span = uniform(
      job.spans.data ? load<Span>(job.spans.row(batch, 0, tile))
                     : in.scoring.keys.queries_in_band(
                           {first_key, first_key + Tiles::kRows}, {0, shape.q_len}));
  const int heads = shape.group / job.splits;
  const int first_head = kv_head * shape.group + split * heads;
  Queries queries(in.scoring, keys, {first_head, first_head + heads}, span);
  find_dk_and_dv<Tiles, kVariant>(in, block.slice, keys, queries, shared, [&] {
    const TokenRows rows = {batch * job.splits + split, kv_head, keys.tokens};
    return KeyGradientRows{job.dk, job.dv, rows};
  });
}
