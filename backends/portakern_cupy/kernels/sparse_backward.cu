// The gradients of sparse attention, on the tiles and in the loops of the dense ones.
#include "key_gradients.cuh"
#include "listed_keys.cuh"
#include "query_gradient.cuh"
#include "sparse_gradients.cuh"

template <class Tiles, Variant kVariant, Walk kWalk>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    sparse_dq(const __grid_constant__ SparseBackwardJob job) {
  using Keys = ListedKeys<Tiles, kVariant, kWalk>;
  auto& shared = Tiles::template shared<QueryGradientShared<Tiles, Keys>>();
  const BackwardInputs& in = job.backward.inputs;
  const QueryGradientBlock block(job.backward, /*uneven=*/false);
  const QueryRows queries = rows_of_list<Tiles::kRows>(job.lists, in.shape, block.batch,
                                                       block.kv_head, block.row_tile);
  if (queries.rows.empty()) return;
  const auto keep_dlogits = [&](auto& dlogits, int first) {
    if constexpr (kVariant != kPlain && kWalk == kGathered) {
      if (!job.dlogits.data || block.slice != 0) return;
      dlogits.for_each([&](int r, int c, auto x) {
        const Row row = queries(job.dlogits, dlogits.row(r));
        const int slot = first + dlogits.column(c);
        if (row.present && slot < job.lists.slots)
          store(row.address + slot * job.dlogits.dim_stride, x);
      });
    }
  };
  const Keys keys(in.scoring, job.lists, queries, shared.keys);
  find_dq<Tiles>(job.backward, block.slice, queries, keys, shared, keep_dlogits);
}

// The queries that list a tile of keys. Each is located two steps ahead, and one that
// sees none of the keys is not read.
template <class Tiles, Variant kVariant>
class ListingQueries {
  using S = Acc<typename Tiles::Element>;
  static constexpr int kStep = Tiles::kStep;

  struct Located {
    int tokens[kStep];  // negative for none
    int heads[kStep];
    S biases[kStep];
  };

 public:
  struct Shared {
    Located located[3];
  };

  struct Rows {
    int batch;
    const Located& located;

    DEVICE int head_at(int r) const { return located.heads[r]; }
    DEVICE int token_at(int r) const { return located.tokens[r]; }
    DEVICE Row operator()(const Tensor& tensor, int r) const {
      return {tensor.row(batch, head_at(r), token_at(r)), token_at(r) >= 0};
    }
  };

  // All threads call it.
  DEVICE ListingQueries(const SparseBackwardJob& job, const Duty& duty,
                        const TokenRows& keys, Shared& shared)
      : job_(job), duty_(duty), keys_(keys), shared_(shared) {
    locate(0);
    locate(1);
    __syncthreads();
  }

  DEVICE bool has_rows() const { return turn_ * kStep < job_.count_rows(duty_); }
  DEVICE Rows rows() const { return {keys_.batch, located(turn_)}; }
  DEVICE bool advance() {
    locate(++turn_ + 1);
    return false;
  }

  template <class Logits, class CoordinatesAt, class OnDerivative, class OnGaps>
  DEVICE void score(Logits& logits, const Rows& rows, CoordinatesAt coordinates,
                    bool edge, OnDerivative, OnGaps) const {
    const Scoring& scoring = job_.backward.inputs.scoring;
    score_listed<kVariant>(logits, scoring, coordinates, edge);
    // With a bias the tile has one key, so a query has one slot here.
    if (kVariant != kPlain && scoring.bias.data) {
      logits.for_each(
          [&](int, int c, S& x) { x += rows.located.biases[logits.column(c)]; });
    }
  }

 private:
  DEVICE Located& located(unsigned turn) const { return shared_.located[turn % 3]; }

  DEVICE void locate(int turn) const {
    const Scoring& scoring = job_.backward.inputs.scoring;
    const int r = threadIdx.x;
    if (r >= kStep) return;
    const Coordinates at =
        job_.query_of(duty_, keys_.batch, keys_.head, turn * kStep + r);
    bool sees =
        at.in_range &&
        !scoring.keys.keys_of(at.batch, at.query).intersect(keys_.tokens).empty();
    if constexpr (kVariant != kPlain) {
      const S bias = sees && scoring.bias.data ? read_bias<S>(scoring.bias, at) : 0;
      located(turn).biases[r] = bias, sees &= !is_hidden(bias);
    }
    located(turn).tokens[r] = sees ? at.query : -1, located(turn).heads[r] = at.head;
  }

  const SparseBackwardJob& job_;
  const Duty& duty_;
  const TokenRows& keys_;
  Shared& shared_;
  int turn_ = 0;
};

// A block holds one tile of a block of keys. `row_tiles` counts those of one block.
template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    sparse_dkdv(const __grid_constant__ SparseBackwardJob job) {
  using Queries = ListingQueries<Tiles, kVariant>;
  auto& shared = Tiles::template shared<KeyGradientShared<Tiles, Queries>>();
  const BackwardJob& backward = job.backward;
  const Shape& shape = backward.inputs.shape;
  const Lists& lists = job.lists;

  unsigned index = blockIdx.x;
  const int slice = peel(index, backward.slices),
            tile = peel(index, backward.row_tiles);
  const int worker = peel(index, job.listings.pieces + lists.key_blocks);
  const int kv_head = peel(index, shape.kv_heads), batch = index;
  const Duty found = job.listings.duty_of(batch, kv_head, worker, lists.key_blocks);
  const Duty duty = {uniform(found.key_block), uniform(found.listings),
                     uniform(found.piece)};
  const Span held =
      lists.tile_of(duty.key_block, tile, Tiles::kRows).intersect({0, shape.kv_len});
  if (held.empty()) return;
  const TokenRows keys = {batch, kv_head, held};
  Queries queries(job, duty, keys, shared.queries);
  find_dk_and_dv<Tiles, kVariant>(backward.inputs, slice, keys, queries, shared, [&] {
    const Span rows = {job.row_of(duty, held.start), job.row_of(duty, held.stop)};
    return KeyGradientRows{job.dk_of(duty), job.dv_of(duty), {batch, kv_head, rows}};
  });
}
