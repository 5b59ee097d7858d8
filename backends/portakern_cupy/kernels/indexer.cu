// The lightning indexer's scores, for as many queries as the workspace holds.
//
// Keys are resident and are the rows of each product. Its columns are the heads of one
// query after another, so the weighted sum over heads stays inside a quad, and a single
// query, as in decode, still fills the tile.
#include "cache.cuh"
#include "indexer_chunk.cuh"
#include "products.cuh"
#include "queries.cuh"

struct ScoreJob {
  IndexerChunk chunk;
  Tensor q, k, weights;
  Cache cache;
  int group, head_dim, key_stop, key_tiles;
  int runs, run_length;  // a block takes one run of queries
};

// A block stages the weights of its whole run, which the host sizes to fit.
constexpr int kRunColumns = 2048;

// Each query's heads are padded to a multiple of 8, the width of one mma. Padding
// repeats the last head, because zeros would turn an infinite key into NaN.
struct HeadColumns {
  int batch, first_head, group, padded_group;
  Span queries;
  int first = 0;

  DEVICE int count() const { return (queries.stop - queries.start) * padded_group; }
  DEVICE HeadColumns from(int column) const {
    return {batch, first_head, group, padded_group, queries, column};
  }
  DEVICE Row operator()(const Tensor& tensor, int c) const {
    unsigned query = first + c;
    const int head = min(peel(query, padded_group), group - 1);
    return {tensor.row(batch, first_head + head, queries.start + query),
            first + c < count()};
  }
};

// Sums weight * relu(product) over the columns of one query after another.
template <class Products>
struct HeadSum {
  using S = typename Products::Element;

  int query, head = 0;
  S sums[Products::kLaneRows] = {};

  // on_score(query, r, score) is called by one lane of row r's quad.
  template <class OnScore>
  DEVICE void add(const Products& products, const S* weights,
                  const HeadColumns& columns, OnScore on_score) {
#pragma unroll
    for (int c = 0; c < Products::kLaneColumns; ++c) {
      const S weight = weights[products.column(c)];
      const bool padding = head + products.column(c % 2) >= columns.group;
      const S threshold = padding ? infinity<S>() : 0;
#pragma unroll
      for (int r = 0; r < Products::kLaneRows; ++r) {
        const S x = products.at[r][c];
        sums[r] += weight * (x <= threshold ? 0 : x);
      }
      if (c % 2 == 0 || (head += 8) < columns.padded_group) continue;
#pragma unroll
      for (int r = 0; r < Products::kLaneRows; ++r) {
        const S score = sum_lanes(sums[r], kQuad);
        if (lane_id() % kQuad == r && query < columns.queries.stop)
          on_score(query, r, score);
        sums[r] = 0;
      }
      ++query, head = 0;
    }
  }
};

// A block's keys, if they are not in a cache.
template <class Tiles, Access kAccess, bool kCached = (kAccess >= kPaged)>
struct ResidentKeys {
  Tile<typename Tiles::Element, Tiles::kRows, Tiles::kWidth> tile;

  DEVICE TokenRows rows(const TokenRows& keys) const { return keys; }
  // All threads call it, then `await_tiles`, and then `finish`.
  DEVICE void fetch(const ScoreJob& job, const TokenRows& keys) {
    load_tile<Tiles::kThreads>(tile, job.k, 0, job.head_dim, keys);
  }
  DEVICE void finish(const ScoreJob&) {}
  template <class Products>
  DEVICE void scale(Products&) const {}
  DEVICE bool is_hole(int) const { return false; }
};

template <class Tiles, Access kAccess>
struct ResidentKeys<Tiles, kAccess, true> {
  using S = Acc<typename Tiles::Element>;
  using KeyTile = Tile<typename Tiles::Element, Tiles::kRows, Tiles::kWidth>;

  KeyTile tile;
  typename Choice<kAccess == kScaled, ByteTile<KeyTile>, char>::Type bytes;
  Place places[Tiles::kRows];
  S factors[Tiles::kRows];

  DEVICE PlacedRows rows(const TokenRows& keys) const { return {places, keys.head}; }

  DEVICE void fetch(const ScoreJob& job, const TokenRows& keys) {
    const int r = threadIdx.x, key = keys.tokens.start + r;
    if (r < Tiles::kRows)
      places[r] = job.cache.locate(keys.batch, key, keys.tokens.stop);
    __syncthreads();
    if constexpr (kAccess == kScaled) {
      load_tile<Tiles::kThreads>(bytes, job.k, 0, job.head_dim, rows(keys));
    } else {
      load_tile<Tiles::kThreads>(tile, job.k, 0, job.head_dim, rows(keys));
    }
    if (r < Tiles::kRows)
      factors[r] = job.cache.key_factor<kAccess, S>(places[r], keys.head);
  }

  DEVICE void finish(const ScoreJob& job) {
    if constexpr (kAccess == kScaled) {
      bytes.template decode<Tiles::kThreads>(tile, job.k.dtype);
      __syncthreads();
    }
  }

  // Before the ReLU, since a scale may be negative.
  template <class Products>
  DEVICE void scale(Products& products) const {
    products.for_each([&](int r, int, S& x) { x *= factors[products.row(r)]; });
  }

  DEVICE bool is_hole(int row) const { return places[row].page == Place::kHidden; }
};

template <class Tiles, Access kAccess = kDirect>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    indexer_scores(const __grid_constant__ ScoreJob job) {
  using T = typename Tiles::Element;
  using S = Acc<T>;
  using Products = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  static_assert(kRunColumns % kStep == 0, "the last tile's weights must fit");
  struct Shared {
    ResidentKeys<Tiles, kAccess> k;
    Tile<T, kStep, Tiles::kWidth> q[2];
    Overflow<Tiles> overflow;
    alignas(16) S weights[kRunColumns];
  };
  Shared& shared = Tiles::template shared<Shared>();
  const IndexerChunk& chunk = job.chunk;

  unsigned pair = blockIdx.x;
  const int first_key = chunk.first_key + peel(pair, job.key_tiles) * Tiles::kRows;
  const int first_query = chunk.first_query + peel(pair, job.runs) * job.run_length;
  uint64 batch = chunk.first_pair + pair;
  const int kv_head = peel(batch, chunk.kv_heads);
  const TokenRows keys = {int(batch), kv_head, {first_key, job.key_stop}};
  const Span run = {first_query, min(first_query + job.run_length,
                                     chunk.first_query + chunk.queries)};
  const Span queries =
      chunk.keys.queries_seeing(batch, {first_key, first_key + Tiles::kRows}, run);
  if (queries.empty()) return;
  const HeadColumns columns = {int(batch), kv_head * job.group, job.group,
                               ceil_div(job.group, 8) * 8, queries};

  const auto fetch = [&](int first, int stage) {
    if (first >= columns.count()) return;
    load_tile<kThreads>(shared.q[stage], job.q, 0, job.head_dim, columns.from(first));
  };
  shared.k.fetch(job, keys);
  fetch(0, 0);
  for (int c = threadIdx.x; c < ceil_div(columns.count(), kStep) * kStep;
       c += kThreads) {
    const Row weight = columns(job.weights, c);
    const bool is_head = weight.present && c % columns.padded_group < job.group;
    shared.weights[c] = is_head ? read_float<S>(job.weights, weight.address) : 0;
  }
  await_tiles();
  shared.k.finish(job);

  const LeftRows<decltype(shared.k.tile), Tiles::kWarpRows, Tiles::kHold> k(
      shared.k.tile);
  HeadSum<Products> sum = {queries.start};
  for (int first = 0, stage = 0; first < columns.count(); first += kStep, stage ^= 1) {
    fetch(first + kStep, stage ^ 1);
    Products products;
    add_row_products(products, k, shared.q[stage]);
    shared.overflow.add(products, as_stored<kAccess>(job.k), shared.k.rows(keys), job.q,
                        columns.from(first), 0, job.head_dim);
    shared.k.scale(products);
    sum.add(products, shared.weights + first, columns, [&](int query, int r, S score) {
      const int key = first_key + products.row(r);
      if (key >= job.key_stop) return;
      S* place = chunk.scores_of<S>(pair, query) + key;
      shared.k.is_hole(products.row(r)) ? store(place, +ScoreBits<S>::kHole)
                                        : store(place, score);
    });
    await_tiles();
  }
}
