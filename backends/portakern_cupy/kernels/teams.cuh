// Sparse attention without tiles, for lists that too few heads share to fill one.
//
// A team of neighbouring lanes holds one row, eight columns to a lane, and meets the
// rows that it is paired with one at a time. A warp's teams take neighbouring rows,
// which on a grid read the same keys.
#pragma once

#include "lists.cuh"
#include "queries.cuh"

constexpr int kTeamColumns = 8;

struct Teams {
  int64 count;
  int lanes;  // in each; a power of two
};

template <class S>
struct Team {
  using Columns = Run<S, kTeamColumns>;

  int lanes, column;
  bool present;
  uint64 index;  // A team past the last repeats it, and writes nothing.

  DEVICE explicit Team(const Teams& teams)
      : lanes(teams.lanes), column(threadIdx.x % teams.lanes * kTeamColumns) {
    index = grid_thread_id() >> (__ffs(lanes) - 1);
    present = index < teams.count;
    if (!present) index = teams.count - 1;
  }

  DEVICE bool leads() const { return present && column == 0; }

  DEVICE Columns read(const Tensor& tensor, Row row, int dim) const {
    if (!row.present) return {};
    return read_run<S, kTeamColumns>(tensor, row.address, column, dim);
  }

  DEVICE void write(const Tensor& tensor, char* row, int dim, const Columns& x) const {
    if (present) write_run(tensor, row, column, dim, x);
  }

  // All lanes call it.
  DEVICE S dot(const Columns& a, const Columns& b) const {
    S sum = 0;
#pragma unroll
    for (int i = 0; i < kTeamColumns; ++i) sum += a.at[i] * b.at[i];
    return sum_lanes(sum, lanes);
  }
};

template <class S, int kLength>
DEVICE void add_multiple(Run<S, kLength>& sums, S factor, const Run<S, kLength>& x) {
#pragma unroll
  for (int i = 0; i < kLength; ++i) sums.at[i] += factor * x.at[i];
}

template <class S, int kLength>
DEVICE Run<S, kLength> times(Run<S, kLength> x, S factor) {
#pragma unroll
  for (S& each : x.at) each *= factor;
  return x;
}

// What is added to a pair's score. Minus infinity hides it, and NaN marks a bad index.
template <class S>
struct Addend {
  S value;

  static DEVICE Addend of(const Scoring& scoring, Coordinates at) {
    if (!at.in_range) return {-infinity<S>()};
    return {scoring.bias.data ? read_bias<S>(scoring.bias, at) : 0};
  }

  DEVICE S logit(S product, const Scoring& scoring) const {
    return is_hidden(value) ? value
                            : rounded_product(product, S(scoring.scale)) + value;
  }
};

// The query of a team, and its list.
template <class S>
class TeamQuery {
 public:
  struct Slot {
    Addend<S> addend;
    int key;  // negative if it is not to be read
  };

  DEVICE TeamQuery(uint64 index, const Shape& shape, const Scoring& scoring,
                   const Lists& lists)
      : scoring_(scoring), lists_(lists) {
    const int member = peel(index, shape.group);
    token_ = peel(index, shape.q_len), kv_head_ = peel(index, shape.kv_heads);
    batch = index, head = kv_head_ * shape.group + member;
    range_ = scoring.keys.keys_of(batch, token_);
    list_ = lists.row(batch, kv_head_, token_);
  }

  DEVICE Row row(const Tensor& tensor) const {
    return {tensor.row(batch, head, token_), true};
  }

  DEVICE Row row(const Tensor& tensor, Slot slot) const {
    return {tensor.row(batch, kv_head_, slot.key), slot.key >= 0};
  }

  DEVICE Slot slot(int i) const {
    const int key = lists_.block_in(list_, i);
    if (key == lists_.key_blocks) return {{not_a_number<S>()}, -1};
    const auto addend =
        Addend<S>::of(scoring_, {batch, head, token_, i, range_.has(key)});
    return {addend, is_hidden(addend.value) ? -1 : key};
  }

  int batch, head;

 private:
  const Scoring& scoring_;
  const Lists& lists_;
  int kv_head_, token_;
  Span range_;
  const char* list_;
};
