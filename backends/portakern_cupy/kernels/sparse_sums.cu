// The sums that follow sparse attention's backward kernels. Their terms may be any in
// number, so they are added in float64, and in a fixed order.
#include "listings.cuh"

struct PiecesJob {
  Listings listings;
  Tensor dk, dv;
  Shape shape;
  int64 threads;
  int k_block, key_blocks;
};

// A thread adds up one element of a crowded block's dk or dv, if its piece is the
// first.
__global__ void sum_pieces(const __grid_constant__ PiecesJob job) {
  const Listings& listings = job.listings;
  const Shape& shape = job.shape;
  uint64 batch = grid_thread_id();
  if (batch >= job.threads) return;
  int column = peel(batch, shape.head_dim + shape.value_dim);
  const int row = peel(batch, job.k_block), piece = peel(batch, listings.pieces);
  const int kv_head = peel(batch, shape.kv_heads);
  const int block = listings.duty_of(batch, kv_head, piece, job.key_blocks).key_block;
  const int key = block * job.k_block + row;
  if (block < 0 || key >= shape.kv_len) return;
  const Span pieces = listings.pieces_of(listings.of_block(batch, kv_head, block));
  if (piece != pieces.start) return;

  const bool is_dk = column < shape.head_dim;
  const Tensor &parts = is_dk ? listings.dk_pieces : listings.dv_pieces,
               &out = is_dk ? job.dk : job.dv;
  column -= is_dk ? 0 : shape.head_dim;
  double sum = 0;
#pragma unroll 4
  for (int i = pieces.start; i < pieces.stop; ++i) {
    const char* part = parts.row(batch, kv_head, i * job.k_block + row);
    sum += read_float<double>(parts, part + column * parts.dim_stride);
  }
  write_float(out, out.row(batch, kv_head, key) + column * out.dim_stride, sum);
}

// A place or a size in the array of all listed pairs.
struct PairGrid {
  int64 batch;
  int head, query, slot;
};

struct SlotSumJob {
  Tensor dlogits;
  Tensor dbias;            // batch row `batch * splits + split`
  PairGrid owned, summed;  // On each axis, one of these sizes is one.
  int64 threads, terms;
  int splits;  // threads that share an element's terms
};

DEVICE PairGrid pair_at(uint64 index, const PairGrid& sizes) {
  const int slot = peel(index, sizes.slot), query = peel(index, sizes.query);
  const int head = peel(index, sizes.head);
  return {int64(index), head, query, slot};
}

// Sums the gradient of the logits over the axes along which the bias broadcasts.
__global__ void sum_slots(const __grid_constant__ SlotSumJob job) {
  if (grid_thread_id() >= job.threads) return;
  PairGrid own = pair_at(grid_thread_id(), job.owned);
  const int64 part = own.batch;
  const int split = peel(own.batch, job.splits);
  const Tensor& dlogits = job.dlogits;
  double sum = 0;
  for (int64 term = split; term < job.terms; term += job.splits) {
    const PairGrid at = pair_at(term, job.summed);
    const char* row =
        dlogits.row(own.batch + at.batch, own.head + at.head, own.query + at.query);
    sum += read_float<double>(dlogits, row + (own.slot + at.slot) * dlogits.dim_stride);
  }
  char* row = job.dbias.row(part, own.head, own.query);
  write_float(job.dbias, row + own.slot * job.dbias.dim_stride, sum);
}
