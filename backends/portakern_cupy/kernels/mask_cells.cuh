// Skips the tiles in which a mask hides every key.
#pragma once

#include "key_range.cuh"
#include "logits.cuh"

// mask_cells.cu gives each square of this many queries and keys a byte: whether any
// query head of a key head sees anything there. Such a cell is live.
constexpr int kCell = 16;

// Walks along the streamed axis. One vote covers 32 cells, so most steps read nothing.
template <Orientation kResident, int kStep>
class CellWalk {
 public:
  // Where the first tile of `streamed` starts that has a live cell in the `resident`
  // rows, or else a number past them all. It moves by whole steps, as only a last tile
  // may be ragged. All lanes call it, always with the same rows and the same stop.
  DEVICE int skip(const Tensor& cells, int batch, int kv_head, Span resident,
                  Span streamed) {
    if (!cells.data || streamed.empty()) return streamed.start;
    for (unsigned cell = streamed.start / kCell; int(cell) * kCell < streamed.stop;
         cell = (cell | (kWarpSize - 1)) + 1) {
      if (cell / kWarpSize != word_) {
        word_ = cell / kWarpSize;
        live_ = vote(cells, cells.row(batch, kv_head, 0), resident, streamed.stop);
      }
      if (const unsigned ahead = live_ >> cell % kWarpSize) {
        const int empty = int(cell + __ffs(ahead) - 1) * kCell - streamed.start;
        return streamed.start + max(empty, 0) / kStep * kStep;
      }
    }
    return streamed.stop;
  }

 private:
  DEVICE unsigned vote(const Tensor& cells, const char* origin, Span resident,
                       int stop) const {
    constexpr bool kAlongKeys = kResident == kQueryRows;
    const int cell = word_ * kWarpSize + lane_id();
    const char* line =
        origin + cell * (kAlongKeys ? cells.dim_stride : cells.seq_stride);
    const int64 across = kAlongKeys ? cells.seq_stride : cells.dim_stride;
    const int last = cell * kCell < stop ? (resident.stop - 1) / kCell : -1;
    byte live = 0;
#pragma unroll 1
    for (int i = resident.start / kCell; i <= last; ++i)
      live |= load<byte>(line + i * across);
    return __ballot_sync(kAllLanes, live);
  }

  unsigned word_ = ~0u, live_ = 0;
};
