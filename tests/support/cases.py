"""Inputs, options and memory layouts that several test files share."""

from typing import NamedTuple

import ml_dtypes
import numpy as np


class Shape(NamedTuple):
    batch: tuple[int, ...] = (2,)
    q_heads: int = 4
    kv_heads: int = 2
    q_len: int = 37
    kv_len: int = 53
    dim: int = 32
    value_dim: int | None = None

    def __str__(self):
        batch = "x".join(map(str, self.batch))
        text = f"{batch},{self.q_heads}/{self.kv_heads},{self.q_len}x{self.kv_len}"
        return f"{text},{self.dim}" + (f"/{self.value_dim}" if self.value_dim else "")

    def arrays(self):
        """Return the shapes of dout, q, k and v."""
        queries = (*self.batch, self.q_heads, self.q_len)
        keys = (*self.batch, self.kv_heads, self.kv_len)
        dim, value_dim = self.dim, self.value_dim
        value_dim = dim if value_dim is None else value_dim
        return (*queries, value_dim), (*queries, dim), (*keys, dim), (*keys, value_dim)

    @property
    def lse(self):
        return (*self.batch, self.q_heads, self.q_len)


SMALL = Shape()


def normal(rng, shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def whole(rng, shape, dtype="float32"):
    """Small whole numbers, whose products and sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def in_layout(array, layout):
    return array.swapaxes(-3, -2).copy() if layout == "bshd" else array


def backward_inputs(rng, shape=SMALL, dtype="float32", kv_dtype=None, layout="bhsd"):
    """Return dout, q, k and v."""
    dtypes = dtype, dtype, kv_dtype or dtype, kv_dtype or dtype
    pairs = zip(shape.arrays(), dtypes, strict=True)
    return tuple(in_layout(normal(rng, *pair), layout) for pair in pairs)


def qkv(*arguments, **options):
    return backward_inputs(*arguments, **options)[1:]


def indexer_inputs(rng, shape=SMALL, dtype="float32", kv_dtype=None, layout="bhsd"):
    """Return whole-number q, k and weights."""
    _, q_shape, k_shape, _ = shape.arrays()
    q, k = whole(rng, q_shape, dtype), whole(rng, k_shape, kv_dtype or dtype)
    weights = in_layout(whole(rng, (*shape.lse, 1), dtype), layout)[..., 0]
    return in_layout(q, layout), in_layout(k, layout), weights


def key_lists(rng, shape=SMALL, slots=19, heads=None, block_size=(1, 1)):
    """Indices for sparse attention, with repeats and unused slots."""
    lists, blocks = -(-shape.q_len // block_size[0]), -(-shape.kv_len // block_size[1])
    size = (*shape.batch, heads or shape.kv_heads, lists, slots)
    return rng.integers(-1 - blocks // 8, blocks, size, np.int32)


def tables(rng, shape, dtype="float32"):
    angles = rng.uniform(0, 2 * np.pi, shape)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def float_mask(rng, shape, dtype="float32"):
    """A bias that hides some keys in each of the two ways."""
    mask, luck = normal(rng, shape, dtype), rng.random(shape)
    mask[luck < 0.1] = -np.inf
    mask[luck > 0.9] = ml_dtypes.finfo(mask.dtype).min
    return mask


def bias(rng, shape, dtype="float32"):
    """It hides a tenth of the keys."""
    values = np.asarray(normal(rng, shape, dtype))
    values[rng.random(shape) < 0.1] = -np.inf
    return values


def alibi_slopes(heads):
    return (2.0 ** np.linspace(-2, -8, heads)).astype(np.float32)


def range_options(rng, shape):
    """Name each way to restrict keys that the indexer shares with attention."""
    batch, q_len, kv_len = shape.batch, shape.q_len, shape.kv_len
    starts = rng.integers(-3, kv_len, (*batch, q_len))
    stops = starts + rng.integers(-2, kv_len, (*batch, q_len))
    lengths = rng.integers(1, kv_len + 1, batch)
    frames = (np.arange(q_len) // 8 + 1) * 8
    return {
        "plain": {},
        "causal": {"causal": True},
        "top-left": {"causal": True, "q_offset": 0},
        "negative-offset": {"causal": True, "q_offset": -5},
        "ragged-cache": {"causal": True, "q_offset": lengths - q_len},
        "query-offsets": {"causal": True, "q_offset": starts - np.arange(q_len)},
        "fixed-range": {"key_range": (3, kv_len - 7)},
        "left-padding": {"causal": True, "key_range": (lengths[..., None] // 2, None)},
        "right-padding": {"key_range": (None, lengths[..., None])},
        "block-causal": {"key_range": (0, frames[(None,) * len(batch)])},
        "query-ranges": {"key_range": (starts, stops.astype(np.int32))},
        "no-keys": {"key_range": (5, 5)},
    }


def attention_options(rng, shape):
    """Name each option of attention, and some mixes."""
    full = (*shape.lse, shape.kv_len)
    ranges = range_options(rng, shape)
    sinks = normal(rng, shape.q_heads) * 2
    padding = rng.random((*shape.batch, 1, 1, shape.kv_len)) < 0.7
    slopes = {"alibi_slopes": alibi_slopes(shape.q_heads)}
    options = ranges | {
        "sliding-window": {"causal": True, "window": (9, None)},
        "two-sided-window": {"window": (20, 3)},
        "window-ahead": {"window": (None, 4), "q_offset": 2},
        "own-key": {"window": (0, 0)},
        "ragged-window": {
            "window": (6, 2),
            "q_offset": rng.integers(-9, 30, full[:-3]),
        },
        "boolean-mask": {"mask": rng.random(full) < 0.6},
        "shared-mask": {"mask": rng.random(full[-2:]) < 0.6},
        "key-mask": {"mask": rng.random(shape.kv_len) < 0.6},
        "query-mask": {"mask": rng.random((shape.q_len, 1)) < 0.6},
        "padding-mask": {"mask": padding},
        "float-mask": {"mask": float_mask(rng, full)},
        "half-mask": {"mask": float_mask(rng, full[-2:], "float16")},
        "scale": {"scale": 0.3},
        "negative-scale": {"scale": -0.1, "causal": True},
        "zero-scale": {"scale": 0, "causal": True},
        "softcap": {"softcap": 1.5},
        "wide-softcap": {"softcap": 50},
        "sinks": {"sinks": sinks},
        "sinks-alone": {"sinks": sinks, **ranges["query-ranges"]},
        "everything": {
            **ranges["ragged-cache"],
            "window": (25, 1),
            "key_range": (2, ranges["query-ranges"]["key_range"][1]),
            "mask": float_mask(rng, full),
            "scale": 0.2,
            "softcap": 3.0,
            "sinks": sinks,
        },
        "bias": {"bias": bias(rng, full)},
        "pair-bias": {"bias": bias(rng, full[-2:]), "mask": padding},
        "key-bias": {"bias": bias(rng, shape.kv_len, "float64"), "softcap": 2.0},
        "alibi": slopes,
        "ragged-alibi": slopes | ranges["ragged-cache"],
        "packed-alibi": slopes | {"q_offset": ranges["query-offsets"]["q_offset"]},
        "dropout": {"dropout": 0.3, "seed": 2**63 - 12345},
        "windowed-dropout": {"dropout": 0.1, "seed": np.array([7]), "window": (20, 3)},
    }
    added = options["everything"] | options["bias"] | slopes
    return options | {"all-added": added, "training": added | options["dropout"]}


RANGE_OPTIONS = list(range_options(np.random.default_rng(0), SMALL))
ATTENTION_OPTIONS = list(attention_options(np.random.default_rng(0), SMALL))


def _filled(view, array):
    view[...] = array
    return view


def _poisoned(shape, dtype):
    """Bytes of 0xff are NaN in every float type, so a stray read shows."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    return np.full(size, 0xFF, np.uint8).view(dtype).reshape(shape)


def sliced(array):
    larger = _poisoned([size + 3 for size in array.shape], array.dtype)
    return _filled(larger[(*(slice(1, -2) for _ in array.shape), ...)], array)


def stepped(array):
    larger = _poisoned((*array.shape, 2), array.dtype)
    return _filled(larger[..., 0], array)


def unaligned(array):
    raw = np.empty(array.nbytes + 1, np.uint8)[1:]
    return _filled(np.ndarray(array.shape, array.dtype, raw), array)


def odd_strides(array):
    """Rows one byte apart, as in a record array."""
    rows = np.zeros(
        array.shape[:-1], [("row", array.dtype, array.shape[-1:]), ("", "B")]
    )
    return _filled(rows["row"], array)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


# Each gives an equal array, laid out differently.
VIEWS = {
    "contiguous": np.copy,
    "sliced": sliced,
    "stepped": stepped,
    "transposed": lambda array: array.copy("F"),
    "reversed": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array,
    "unaligned": unaligned,
    "odd-strides": odd_strides,
    "read-only": read_only,
}


def viewed(view, value):
    """Apply a view to each array in a tuple of arguments or a dict of options."""
    if isinstance(value, dict):
        return {name: viewed(view, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(viewed(view, item) for item in value)
    return view(value) if isinstance(value, np.ndarray) else value
