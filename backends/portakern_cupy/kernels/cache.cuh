// Where a cache keeps each key, and its scale. Nothing else reads a block table.
#pragma once

#include "eight_bits.cuh"

// How a kernel comes by its queries and keys. The host picks the first that will do,
// so that no call pays for a later one; see tiling.py.
enum Access {
  kDirect,
  kPacked,  // A TilePlan may give blocks their queries.
  kPaged,   // And a block table may place the keys.
  kScaled,  // And they have 8 bits, and scales.
};

// A key's row in k, v and their scales. Without a table, a batch row is one page.
struct alignas(8) Place {
  static constexpr int kHidden = -1;   // No query sees the key.
  static constexpr int kOutside = -2;  // It is in no array, and its scores are NaN.

  int page, row;

  DEVICE bool present() const { return page >= 0; }
  DEVICE Row in(const Tensor& tensor, int kv_head) const {
    return {tensor.row(page, kv_head, row), present()};
  }
};

struct Scale {
  Tensor array;
  double number;  // if there is no array

  template <class S>
  DEVICE S at(Place place, int kv_head) const {
    if (!place.present()) return 0;
    if (!array.data) return S(number);
    return read_float<S>(array, place.in(array, kv_head).address);
  }
};

struct Cache {
  Tensor table;
  Scale k_scale, v_scale;
  int pages, page_size;

  // Whatever `key` is and the table holds, a place that is present lies in the pool.
  DEVICE Place locate(int batch, int64 key, int kv_len) const {
    if (key < 0) return {Place::kHidden, 0};
    if (key >= kv_len) return {Place::kOutside, 0};
    if (!table.data) return {batch, int(key)};
    unsigned entry = key;
    const int row = peel(entry, page_size);
    const int64 page = read_integer(table, table.row(batch, 0, entry));
    if (page < 0) return {Place::kHidden, 0};
    return {page >= pages ? Place::kOutside : int(page), row};
  }

  // What a key's products with q are multiplied by.
  template <Access kAccess, class S>
  DEVICE S key_factor(Place place, int kv_head) const {
    if (place.page == Place::kOutside) return not_a_number<S>();
    if (kAccess != kScaled) return 1;
    // A negative product times infinity would pass for a hidden key.
    const S scale = k_scale.at<S>(place, kv_head);
    return fabs(scale) < infinity<S>() ? scale : not_a_number<S>();
  }
};

// The rows of a tile, from their places in shared memory.
struct PlacedRows {
  const Place* places;
  int kv_head;

  DEVICE Row operator()(const Tensor& tensor, int r) const {
    return places[r].in(tensor, kv_head);
  }
};

// k or v, as `load_tile` takes it.
template <Access kAccess>
DEVICE decltype(auto) as_stored(const Tensor& tensor) {
  if constexpr (kAccess == kScaled) {
    return Encoded{tensor};
  } else {
    return tensor;
  }
}
