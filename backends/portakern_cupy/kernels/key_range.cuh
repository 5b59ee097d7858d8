// Which keys a query may see: causal, window, padding and packing in one rule.
#pragma once

#include "tensor.cuh"

// The integers from `start` up to but not including `stop`.
struct alignas(8) Span {
  int start, stop;

  DEVICE bool empty() const { return start >= stop; }
  DEVICE bool has(int i) const { return start <= i && i < stop; }
  DEVICE bool covers(Span other) const {
    return start <= other.start && other.stop <= stop;
  }
  DEVICE Span intersect(Span other) const {
    return {max(start, other.start), min(stop, other.stop)};
  }
  // The smallest span that covers both. Start a reduction from nothing().
  DEVICE Span join(Span other) const {
    return other.empty() ? *this : Span{min(start, other.start), max(stop, other.stop)};
  }
};

// The host declines longer axes, so sums of two positions fit an int.
constexpr int kLongest = 1 << 30;
DEVICE Span nothing() { return {kLongest, 0}; }

// For a value that all lanes share. A broadcast proves that to the compiler, which then
// keeps loops over it, and their addresses, out of the threads' scarce registers.
DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
DEVICE Span uniform(Span span) { return {uniform(span.start), uniform(span.stop)}; }

DEVICE Span join_lanes(Span span) {
  return uniform({min_lanes(span.start), max_lanes(span.stop)});
}

DEVICE Span intersect_lanes(Span span) {
  return uniform({max_lanes(span.start), min_lanes(span.stop)});
}

// The numbers are those of the contract's Band, which gives the rule.
struct KeyRange {
  Tensor q_offsets, starts, stops;
  int band_start, band_stop, start, stop;
  int64 first_key, reach_start, reach_stop, diagonal;

  // Only arrays can leave a gap between the ranges of neighbouring queries.
  DEVICE bool has_arrays() const { return starts.data || stops.data || q_offsets.data; }

  // Whether later queries may see further, as when causal.
  DEVICE bool grows() const {
    return band_stop < stop || stops.seq_stride ||
           (q_offsets.data && reach_stop < kFar);
  }

  DEVICE Span keys_of(int batch, int query) const {
    const auto narrow = [](int64 key) { return int(clamp(key, 0, kLongest)); };
    Span keys = Span{query + band_start, query + band_stop}.intersect({start, stop});
    if (q_offsets.data) {
      const int64 position = query + read_position(q_offsets, batch, query);
      keys = keys.intersect(
          {narrow(position + reach_start), narrow(position + reach_stop)});
    }
    if (starts.data) {
      keys.start =
          max(keys.start, narrow(read_position(starts, batch, query) - first_key));
    }
    if (stops.data) {
      keys.stop =
          min(keys.stop, narrow(read_position(stops, batch, query) - first_key));
    }
    return keys;
  }

  // The key at which a query stands. It may lie far outside the array.
  DEVICE int64 position_of(int batch, int query) const {
    const int64 offset = q_offsets.data ? read_position(q_offsets, batch, query) : 0;
    return query + diagonal + offset;
  }

  // Those of `queries` that see one of `keys`, leaving the arrays aside.
  DEVICE Span queries_in_band(Span keys, Span queries) const {
    keys = keys.intersect({start, stop});
    if (keys.empty() || band_start >= band_stop) return nothing();
    queries = queries.intersect({keys.start - band_stop + 1, keys.stop - band_start});
    return queries.empty() ? nothing() : queries;
  }

  // From the first to the last of `queries` that sees one of `keys`. All lanes call it.
  DEVICE Span queries_seeing(int batch, Span keys, Span queries) const {
    queries = queries_in_band(keys, queries);
    if (queries.empty() || !has_arrays()) return queries;
    Span found = nothing();
#pragma unroll 4
    for (int query = queries.start + lane_id(); query < queries.stop;
         query += kWarpSize) {
      if (!keys_of(batch, query).intersect(keys).empty())
        found = found.join({query, query + 1});
    }
    return join_lanes(found);
  }
};
