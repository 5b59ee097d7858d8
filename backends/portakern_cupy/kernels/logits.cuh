// What the parts of scoring share.
#pragma once

#include "fragment.cuh"

// The options that a kernel is compiled for. Each variant takes the calls of those
// before it too, and the host picks the first that will do; see tiling.py.
enum Variant {
  kPlain,     // an ordinary positive scale, and key ranges
  kModified,  // any scale, a cap and a mask, or a bias for each slot
  kTraining,  // a bias, ALiBi and dropout
};

// What the rows of a fragment of logits are. Its columns are the other.
enum Orientation { kQueryRows, kKeyRows };

// Which logit an element of a fragment is, as indices into the call's own arrays. A row
// of a fragment has one batch and head.
struct Coordinates {
  int batch, head, query, key;
  bool in_range;  // The key is in the query's range, and neither is padding.
};

// Which columns of a tile of logits a block table hides: here, none.
struct NoHoles {
  static constexpr bool any = false;

  DEVICE bool has(int) const { return false; }
};

template <class S>
DEVICE bool is_hidden(S logit) {
  return logit == -infinity<S>();
}
