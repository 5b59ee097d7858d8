// The gradient of a bias or mask: that of the logits, summed over its broadcast axes.
//
// A block owns one tile of the result, and adds up in a fixed order the tiles of logits
// that fall on it, its terms. It keeps no sum as wide as a head, so the columns of any
// head stream through the same narrow tiles.
#include "gradients.cuh"
#include "long_sum.cuh"
#include "products.cuh"
#include "queries.cuh"

// A place or a size in the grid of all tiles of logits.
struct TileGrid {
  int batch, head, query_tile, key_tile;
};

struct BiasGradientJob {
  BackwardInputs inputs;
  Tensor dbias;            // batch row `batch * splits + split`
  TileGrid owned, summed;  // On each axis, one of these sizes is one.
  int64 terms;             // the product of `summed`
  int queries, keys;       // of dbias
  int tiles;               // the product of `owned`
  int splits;              // blocks that share a tile's terms
};

template <class Index>
DEVICE TileGrid place_in(Index index, const TileGrid& sizes) {
  const int key_tile = peel(index, sizes.key_tile);
  const int query_tile = peel(index, sizes.query_tile), head = peel(index, sizes.head);
  return {int(index), head, query_tile, key_tile};
}

struct Term {
  int64 index;  // job.terms or more after the last
  int batch, head, first_query, first_key;
};

// Finds a block's first term from `index` on that has a key in range, and that the
// mask does not hide. All lanes call it.
template <class Tiles>
DEVICE Term find_term(const BiasGradientJob& job, const TileGrid& own, int64 index) {
  for (; index < job.terms; index += job.splits) {
    const TileGrid at = place_in(uint64(index), job.summed);
    const int batch = own.batch + at.batch;
    const int query = (own.query_tile + at.query_tile) * Tiles::kRows;
    const int key = (own.key_tile + at.key_tile) * Tiles::kStep;
    const Span queries = {query, min(query + Tiles::kRows, job.inputs.shape.q_len)};
    const Span keys = {key, min(key + Tiles::kStep, job.inputs.shape.kv_len)};
    const Scoring& scoring = job.inputs.scoring;
    if (scoring.keys.queries_seeing(batch, keys, queries).empty()) continue;
    const int head = own.head + at.head, kv_head = head / job.inputs.shape.group;
    const int live = CellWalk<kQueryRows, Tiles::kStep>().skip(
        scoring.mask_cells, batch, kv_head, queries, keys);
    if (live < keys.stop) return {index, batch, head, query, key};
  }
  return {index};
}

// Adds a term's gradient of the logits to `sums`, given q . k and dout . v.
template <Variant kVariant, class Logits, class S>
DEVICE void add_term(Logits& sums, Logits& logits, Logits& dlogits,
                     const BackwardInputs& in, const Term& term,
                     const RowStats<S>* row_stats) {
  const TokenRows queries = {term.batch, term.head, {term.first_query, in.shape.q_len}};
  Span visible[Logits::kLaneRows];
  S shifts[Logits::kLaneRows];
#pragma unroll
  for (int r = 0; r < Logits::kLaneRows; ++r) {
    visible[r] = row_stats[Logits::row(r)].keys;
    shifts[r] = in.refinement.shift<S>(queries, Logits::row(r));
  }
  const auto coordinates = [&](int r, int c) -> Coordinates {
    const int row = Logits::row(r), key = term.first_key + Logits::column(c);
    return {term.batch, term.head, term.first_query + row, key, visible[r].has(key)};
  };
  KeptWeights<kVariant, kQueryRows, Logits>(in.scoring.dropout, coordinates)
      .apply_to_gradients(dlogits);
  dlogits.for_each([&](int r, int, S& x) { x -= row_stats[Logits::row(r)].delta; });
  // The bias is added after the cap, and no product follows that a NaN could spoil.
  score<kVariant, kQueryRows>(
      logits, in.scoring, coordinates, true, [](int, int, S) {}, [] {});
  const S scale = subtract_shifts(logits, pending_scale<kVariant, S>(in.scoring), true,
                                  [&](int r, int) { return shifts[r]; });
  unsigned live_rows = 0;
  differentiate(logits, dlogits, scale, true, live_rows,
                [&](int r, int) { return row_stats[Logits::row(r)].lse; });
  sums.for_each([&](int r, int c, S& x) { x += dlogits.at[r][c]; });
}

// Writes or adds `sums` to the block's tile of dbias, summed along an axis of size one.
// All threads call it, and it destroys the tiles.
template <class Tiles, class Logits>
DEVICE void write_sums(Logits& sums, const BiasGradientJob& job, const TileGrid& own,
                       int split, bool adds) {
  using S = typename Logits::Element;
  constexpr int kRows = Tiles::kRows, kStep = Tiles::kStep;
  struct Staging {
    alignas(16) S at[kRows][kStep + 8];
  };
  auto& staged = Tiles::template shared<Staging>().at;
#pragma unroll
  for (int r = 0; r < Logits::kLaneRows; ++r) {
    if (job.keys == 1) {
      S row_sum = 0;
#pragma unroll
      for (const S x : sums.at[r]) row_sum += x;
      sums.at[r][0] = sum_lanes(row_sum, kQuad);
    }
#pragma unroll
    for (int c = 0; c < Logits::kLaneColumns; c += 2) {
      store(&staged[sums.row(r)][sums.column(c)],
            Run<S, 2>{sums.at[r][c], sums.at[r][c + 1]});
    }
  }
  __syncthreads();
  const int rows_in_sum = job.queries == 1 ? kRows : 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < kRows * kStep; i += Tiles::kThreads) {
    const int row = i / kStep, column = i % kStep;
    const int query = own.query_tile * kRows + row, key = own.key_tile * kStep + column;
    if (query >= job.queries || key >= job.keys) continue;
    S sum = 0;
    for (int n = 0; n < rows_in_sum; ++n) sum += staged[row + n][column];
    char* entry =
        job.dbias.row(int64(own.batch) * job.splits + split, own.head, query) +
        key * job.dbias.dim_stride;
    store(entry, adds ? load<S>(entry) + sum : sum);
  }
  __syncthreads();
}

template <class Tiles, Variant kVariant>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    attention_dbias(const __grid_constant__ BiasGradientJob job) {
  using T = typename Tiles::Element;
  using S = Acc<T>;
  using Logits = Fragment<S, Tiles::kWarpRows, Tiles::kStep>;
  using QueryTile = Tile<T, Tiles::kRows, Tiles::kWidth>;
  using Left = LeftRows<QueryTile, Tiles::kWarpRows, false>;
  constexpr int kThreads = Tiles::kThreads;
  struct Stage {
    QueryTile q, dout;
    Tile<T, Tiles::kStep, Tiles::kWidth> k, v;
    RowStats<S> row_stats[Tiles::kRows];
  };
  auto& stages = Tiles::template shared<Stage[2]>();
  const BackwardInputs& in = job.inputs;
  const Shape& shape = in.shape;
  const int columns = max(shape.head_dim, shape.value_dim);

  const auto fetch = [&](const Term& term, int column, Stage& stage) {
    if (term.index >= job.terms) return;
    const TokenRows queries = {term.batch, term.head, {term.first_query, shape.q_len}};
    const TokenRows keys = {
        term.batch, term.head / shape.group, {term.first_key, shape.kv_len}};
    load_tile<kThreads>(stage.q, in.q, column, shape.head_dim, queries);
    load_tile<kThreads>(stage.k, in.k, column, shape.head_dim, keys);
    load_tile<kThreads>(stage.dout, in.dout, column, shape.value_dim, queries);
    load_tile<kThreads>(stage.v, in.v, column, shape.value_dim, keys);
    fetch_row_stats<Tiles::kRows>(stage.row_stats, in.row_stats, queries);
  };

  // Blocks that read the same rows of q and k are neighbours, to meet in the L2 cache.
  unsigned index = blockIdx.x;
  const TileGrid own = place_in(unsigned(peel(index, job.tiles)), job.owned);
  const int split = index;
  Term next = find_term<Tiles>(job, own, split);
  for (bool adds = false; !adds || next.index < job.terms; adds = true) {
    fetch(next, 0, stages[0]);
    await_tiles();
    Logits sums;  // of one segment, as in long_sum.cuh
    for (int n = 0, stage = 0; n < kSegmentTerms && next.index < job.terms; ++n) {
      const Term term = next;
      next = find_term<Tiles>(job, own, term.index + job.splits);
      Logits logits, dlogits;
      for (int column = 0; column < columns; stage ^= 1) {
        column += Tiles::kWidth;
        const bool last = column >= columns;
        fetch(last ? Term(next) : Term(term), last ? 0 : column, stages[stage ^ 1]);
        const Stage& now = stages[stage];
        add_row_products(logits, Left(now.q), now.k);
        add_row_products(dlogits, Left(now.dout), now.v);
        if (last) add_term<kVariant>(sums, logits, dlogits, in, term, now.row_stats);
        await_tiles();
      }
    }
    write_sums<Tiles>(sums, job, own, split, adds);
  }
}
