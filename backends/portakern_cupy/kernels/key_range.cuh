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

// For a span that all lanes share. A broadcast proves that to the compiler, which then
// keeps loops over it, and their addresses, out of the threads' scarce registers.
DEVICE Span uniform(Span span) {
  return {__shfl_sync(kAllLanes, span.start, 0), __shfl_sync(kAllLanes, span.stop, 0)};
}

DEVICE Span join_lanes(Span span) {
  return uniform({min_lanes(span.start), max_lanes(span.stop)});
}

DEVICE Span intersect_lanes(Span span) {
  return uniform({max_lanes(span.start), min_lanes(span.stop)});
}

struct KeyRange {
  Tensor starts, stops;
  int band_start, band_stop, start, stop;

  // Only arrays can leave a gap between the ranges of neighbouring queries.
  DEVICE bool has_arrays() const { return starts.data || stops.data; }

  DEVICE Span keys_of(int batch, int query) const {
    Span keys = Span{query + band_start, query + band_stop}.intersect({start, stop});
    if (starts.data) {
      keys.start =
          max(keys.start, int(read_integer(starts, starts.row(batch, 0, query))));
    }
    if (stops.data) {
      keys.stop = min(keys.stop, int(read_integer(stops, stops.row(batch, 0, query))));
    }
    return keys;
  }

  // From the first to the last of `queries` that sees one of `keys`. All lanes call it.
  DEVICE Span queries_seeing(int batch, Span keys, Span queries) const {
    keys = keys.intersect({start, stop});
    if (keys.empty() || band_start >= band_stop) return nothing();
    queries = queries.intersect({keys.start - band_stop + 1, keys.stop - band_start});
    if (queries.empty()) return nothing();
    if (!has_arrays()) return queries;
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
