// Attention over listed keys. A block's rows are query heads of one token, because
// only they share a list.
#include "forward.cuh"

struct SparseJob {
  ForwardJob forward;
  Tensor indices;
  double scale;
  int slots;
};

// To the forward pass, slot i of the list is key i.
template <class Tiles>
class ListedKeys {
 public:
  using S = Acc<typename Tiles::Element>;
  struct Shared {};

  DEVICE ListedKeys(const SparseJob& job, const ForwardBlock& block, int token)
      : job_(job),
        block_(block),
        list_(job.indices.row(block.batch, block.kv_head, token)) {}

  DEVICE Span span() const { return {0, job_.slots}; }
  DEVICE S pending_scale() const { return 1; }

  // Slots that name no key are not read, so they need no gap filter.
  DEVICE auto rows(Span slots) const {
    return [this, slots](const Tensor& tensor, int r) {
      const int64 key = key_in(slots.start + r);
      const bool present = key >= 0 && key < job_.forward.shape.kv_len;
      return Row{tensor.row(block_.batch, block_.kv_head, present ? key : 0), present};
    };
  }

  template <class Logits, class TileType, class OnDerivative>
  DEVICE void score(Logits& logits, int first, TileType&, OnDerivative) const {
    const S scale = S(job_.scale);
#pragma unroll
    for (int c = 0; c < Logits::kLaneColumns; ++c) {
      const int64 key = key_in(first + logits.column(c));
      const bool beyond = key >= job_.forward.shape.kv_len;
#pragma unroll
      for (int r = 0; r < Logits::kLaneRows; ++r) {
        S& x = logits.at[r][c];
        x = key < 0  ? -infinity<S>()
            : beyond ? not_a_number<S>()
                     : rounded_product(x, scale);
      }
    }
  }

 private:
  DEVICE int64 key_in(int slot) const {
    const Tensor& indices = job_.indices;
    if (slot >= job_.slots) return -1;
    return read_integer(indices, list_ + slot * indices.dim_stride);
  }

  const SparseJob& job_;
  const ForwardBlock& block_;
  const char* list_;
};

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    sparse_attention(const __grid_constant__ SparseJob job) {
  using Keys = ListedKeys<Tiles>;
  auto& shared = Tiles::template shared<ForwardShared<Tiles, Keys>>();
  const ForwardJob& forward = job.forward;
  const ForwardBlock block(forward);
  const int group = forward.shape.group;
  int token = block.row_tile;
  const int first_head = peel(token, ceil_div(group, Tiles::kRows)) * Tiles::kRows;
  const QueryRows queries = {block.batch,
                             block.kv_head,
                             group,
                             {token * group + first_head, (token + 1) * group}};
  attend<Tiles>(forward, block, queries, Keys(job, block, token), shared);
}
