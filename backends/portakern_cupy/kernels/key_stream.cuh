// Brings tiles of keys and values to the forward pass, one step ahead of its products.
#pragma once

#include "cache.cuh"
#include "queries.cuh"

// What a block streams: all of k, and one slice of the columns of v.
struct StreamSource {
  const Tensor &k, &v;
  const Cache& cache;
  const Shape& shape;
  int batch, kv_head, slice;
  Span span;

  template <int kThreads, class KeyTile, class ValueTile, class RowAt>
  DEVICE void fetch(KeyTile& keys, ValueTile& values, RowAt rows) const {
    load_tile<kThreads>(keys, k, 0, shape.head_dim, rows);
    load_tile<kThreads>(values, v, slice * ValueTile::kWidth, shape.value_dim, rows);
  }
};

// All threads call start(), and for the tile from each `first` on, prefetch(first) and
// then advance(first). Between those two, the other members describe that tile. The
// next one starts at following().
template <class Tiles, class Keys>
class DirectStream {
 public:
  struct Shared {
    KeyTile<Tiles> k[2];
    ValueTile<Tiles> v[2];
  };

  DEVICE DirectStream(const StreamSource& source, const Keys& keys, Shared& shared)
      : source_(source), keys_(keys), shared_(shared) {}

  DEVICE void start() {
    sources().set(source_.k, 0, source_.v, source_.slice * Tiles::kValueWidth,
                  source_.batch, source_.kv_head, source_.shape);
    fetch(source_.span.start, 0);
    await_tiles();
  }
  DEVICE void prefetch(int first) {
    following_ = keys_.skip({first + Tiles::kStep, source_.span.stop});
    if (!sources().fill(stage_ ^ 1, rows(following_))) fetch(following_, stage_ ^ 1);
  }
  DEVICE int following() const { return following_; }
  DEVICE void advance(int) {
    await_tiles();
    stage_ ^= 1;
  }

  DEVICE auto& k() const { return shared_.k[stage_]; }
  DEVICE auto& v() const { return shared_.v[stage_]; }
  DEVICE auto rows(int first) const { return keys_.rows({first, source_.span.stop}); }

  // Completes q . k, and says which keys have no page.
  template <class Logits>
  DEVICE NoHoles finish_products(Logits&) const {
    return {};
  }

 private:
  DEVICE Sources<Tiles> sources() const { return {shared_.k, shared_.v}; }

  DEVICE void fetch(int first, int stage) {
    if (first >= source_.span.stop) return;
    source_.fetch<Tiles::kThreads>(shared_.k[stage], shared_.v[stage], rows(first));
  }

  const StreamSource& source_;
  const Keys& keys_;
  Shared& shared_;
  int stage_ = 0, following_;
};

// Values, with the scale of each row.
template <class Tiles>
struct ScaledValues : ValueTile<Tiles> {
  alignas(16) Acc<typename Tiles::Element> scales[Tiles::kStep];
};

// A key that no query sees may have a NaN scale too.
template <int kThreads, class Tiles>
DEVICE void keep_rows(ScaledValues<Tiles>& values, uint64 kept) {
  keep_rows<kThreads, ValueTile<Tiles>>(values, kept);
  for (int r = threadIdx.x; r < Tiles::kStep; r += kThreads) {
    if (!(kept >> r & 1)) values.scales[r] = 0;
  }
}

// The same for a cache. Each key is located once, two steps ahead, so that copies never
// wait for the table. Bytes have tiles of their own, and are decoded between steps.
template <class Tiles, class Keys, Access kAccess>
class CacheStream {
  using S = Acc<typename Tiles::Element>;
  static constexpr int kThreads = Tiles::kThreads, kStep = Tiles::kStep;
  static constexpr int kThreadKeys = (kStep + kThreads - 1) / kThreads;

  struct Decoded {
    ByteTile<KeyTile<Tiles>> k_bytes;
    ByteTile<ValueTile<Tiles>> v_bytes;
    KeyTile<Tiles> k;
    ScaledValues<Tiles> v;
    alignas(16) S k_factors[kStep];
  };
  struct Located {
    Place places[kStep];
    int warp_found_absent[4];  // It spares most tiles a look at each place.
  };
  using Buffered = typename DirectStream<Tiles, Keys>::Shared;

 public:
  struct Shared : Choice<kAccess == kScaled, Decoded, Buffered>::Type {
    Located located[4];  // Three are in use at a time.
  };

  struct Holes {
    const Place* places;
    bool any;

    DEVICE bool has(int column) const { return places[column].page == Place::kHidden; }
  };

  DEVICE CacheStream(const StreamSource& source, const Keys& keys, Shared& shared)
      : source_(source), keys_(keys), shared_(shared) {}

  DEVICE void start() {
    locate(source_.span.start, 1);
    __syncthreads();
    prefetch(0);
    advance(0);
  }

  DEVICE int following() const { return following_; }

  DEVICE void prefetch(int) {
    following_ = last_located_;
    if (following_ >= source_.span.stop) return;
    const PlacedRows rows = {places(1), source_.kv_head};
    if constexpr (kAccess == kScaled) {
      source_.fetch<kThreads>(shared_.k_bytes, shared_.v_bytes, rows);
    } else {
      source_.fetch<kThreads>(shared_.k[~turn_ & 1], shared_.v[~turn_ & 1], rows);
    }
  }

  DEVICE void advance(int) {
    if (following_ >= source_.span.stop) return await_tiles();
    const int later = keys_.skip({following_ + kStep, source_.span.stop});
    if constexpr (kAccess == kScaled) {
      // These loads and the table's are all in flight beside the copies.
      S k_factors[kThreadKeys], v_scales[kThreadKeys];
      for_own_keys([&](int i, int r) {
        const Cache& cache = source_.cache;
        k_factors[i] = cache.key_factor<kAccess, S>(places(1)[r], source_.kv_head);
        v_scales[i] = cache.v_scale.at<S>(places(1)[r], source_.kv_head);
      });
      locate(later, 2);
      await_tiles();
      for_own_keys([&](int i, int r) {
        shared_.k_factors[r] = k_factors[i], shared_.v.scales[r] = v_scales[i];
      });
      shared_.k_bytes.template decode<kThreads>(shared_.k, source_.k.dtype);
      shared_.v_bytes.template decode<kThreads>(shared_.v, source_.v.dtype);
      __syncthreads();
    } else {
      locate(later, 2);
      await_tiles();
    }
    ++turn_;
  }

  DEVICE auto& k() const { return current(shared_.k); }
  DEVICE auto& v() const { return current(shared_.v); }
  DEVICE PlacedRows rows(int) const { return {places(0), source_.kv_head}; }

  template <class Logits>
  DEVICE Holes finish_products(Logits& logits) const {
    const bool absent =
        __any_sync(kAllLanes, located(0).warp_found_absent[lane_id() % Tiles::kWarps]);
    if constexpr (kAccess == kScaled) {
      logits.for_each(
          [&](int, int c, S& x) { x *= shared_.k_factors[logits.column(c)]; });
    } else if (absent) {
      logits.for_each([&](int, int c, S& x) {
        x *= source_.cache.key_factor<kAccess, S>(places(0)[logits.column(c)], 0);
      });
    }
    return {places(0), absent};
  }

 private:
  DEVICE Located& located(int ahead) const {
    return shared_.located[(turn_ + ahead) & 3];
  }
  DEVICE Place* places(int ahead) const { return located(ahead).places; }

  template <class Buffers>
  DEVICE auto& current(Buffers& buffers) const {
    if constexpr (kAccess == kScaled) {
      return buffers;
    } else {
      return buffers[turn_ & 1];
    }
  }

  // Calls body(i, r) for this thread's i-th key, which is row r of a tile.
  template <class Body>
  static DEVICE void for_own_keys(Body body) {
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int r = threadIdx.x + i * kThreads;
      if (r < kStep) body(i, r);
    }
  }

  DEVICE void locate(int first, int ahead) {
    static_assert(Tiles::kWarps <= 4);
    last_located_ = first;
    bool absent = false;
    for_own_keys([&](int, int r) {
      const int64 key = first + r < source_.span.stop ? keys_.key_in(first + r) : -1;
      const Place place =
          source_.cache.locate(source_.batch, key, source_.shape.kv_len);
      places(ahead)[r] = place, absent |= !place.present();
    });
    absent = __any_sync(kAllLanes, absent);
    if (lane_id() == 0) located(ahead).warp_found_absent[warp_id()] = absent;
  }

  const StreamSource& source_;
  const Keys& keys_;
  Shared& shared_;
  int turn_ = -1, following_, last_located_;
};

template <class Tiles, class Keys, Access kAccess>
using KeyStream =
    typename Choice<(kAccess >= kPaged), CacheStream<Tiles, Keys, kAccess>,
                    DirectStream<Tiles, Keys>>::Type;
