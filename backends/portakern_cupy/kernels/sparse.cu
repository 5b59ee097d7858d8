// Attention over listed keys. A block's rows are query heads of one token, because
// only they share a list. Its Scoring has only a scale: no mask, cap or key range.
#include "forward.cuh"

struct SparseJob {
  ForwardJob forward;
  Scoring scoring;
  Cache cache;
  Tensor indices;
  int slots;
};

// To the forward pass, slot i of the list is key i.
template <class Tiles, Variant kVariant>
class ListedKeys {
 public:
  using S = Acc<typename Tiles::Element>;
  static constexpr bool kMayDrop = false;
  struct Shared {};

  DEVICE ListedKeys(const SparseJob& job, const QueryRows& queries)
      : job_(job),
        queries_(queries),
        list_(job.indices.row(queries.batch, queries.kv_head, queries.token(0))) {}

  DEVICE Span span() const { return {0, job_.slots}; }
  DEVICE S pending_scale() const { return ::pending_scale<kVariant, S>(job_.scoring); }

  // Slots that name no key are not read, so they need no gap filter.
  DEVICE auto rows(Span slots) const {
    return [this, slots](const Tensor& tensor, int r) {
      const int64 key = key_in(slots.start + r);
      const bool present = key >= 0 && key < job_.forward.shape.kv_len;
      return Row{tensor.row(queries_.batch, queries_.kv_head, present ? key : 0),
                 present};
    };
  }

  // An index of kv_len or more makes its logits NaN.
  template <class Logits, class TileType, class OnDerivative, class Holes>
  DEVICE void score(Logits& logits, int first, TileType&, OnDerivative on_derivative,
                    Holes holes) const {
    int64 keys[Logits::kLaneColumns];
#pragma unroll
    for (int c = 0; c < Logits::kLaneColumns; ++c)
      keys[c] = key_in(first + Logits::column(c));
    logits.for_each([&](int, int c, S& x) {
      if (keys[c] >= job_.forward.shape.kv_len) x = not_a_number<S>();
    });
    const auto coordinates = [&](int r, int c) -> Coordinates {
      const int row = Logits::row(r);
      return {queries_.batch, queries_.head(row), queries_.token(row), int(keys[c]),
              keys[c] >= 0 && !holes.has(Logits::column(c))};
    };
    ::score<kVariant, kQueryRows>(logits, job_.scoring, coordinates, true,
                                  on_derivative, [] {});
  }

  DEVICE int64 key_in(int slot) const {
    const Tensor& indices = job_.indices;
    if (slot >= job_.slots) return -1;
    return read_integer(indices, list_ + slot * indices.dim_stride);
  }

 private:
  const SparseJob& job_;
  const QueryRows& queries_;
  const char* list_;
};

template <class Tiles, Variant kVariant, Access kAccess = kDirect>
__global__ void __launch_bounds__(Tiles::kThreads, kFewestBlocks)
    sparse_attention(const __grid_constant__ SparseJob job) {
  using Keys = ListedKeys<Tiles, kVariant>;
  auto& shared = Tiles::template shared<ForwardShared<Tiles, Keys, kAccess>>();
  const ForwardJob& forward = job.forward;
  const ForwardBlock block(forward);
  const int group = forward.shape.group;
  int token = block.row_tile;
  const int first_head = peel(token, ceil_div(group, Tiles::kRows)) * Tiles::kRows;
  const QueryRows queries = {block.batch,
                             block.kv_head,
                             group,
                             {token * group + first_head, (token + 1) * group}};
  attend<Tiles>(forward, job.cache, block, queries, Keys(job, queries), shared);
}
