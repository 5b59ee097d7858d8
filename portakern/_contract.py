"""What a back end is given and what it must do. Back ends import only this module.

The front end checks a request, lowers it to one of the call records below and
hands that to the back end's function of the same operation (see `Backend`).

Every record obeys these rules:

* Main arrays are ``(batch, heads, seq, dim)`` views in native byte order. Their
  strides and alignment are arbitrary, and they may be read-only.
* An axis written ``batch|1`` may have size 1, and then broadcasts.
* All arrays belong to one library and one device, and no axis is empty: empty
  calls go to the portable back end.
* Shapes and dtypes are checked. The *values* of ``positions`` and ``indices``
  are not, because that could stall a device: kernels guard them.
* ``out`` is a place the result may be written to. It overlaps neither itself
  nor an input, except that a RoPE destination may be exactly its own input.
  A back end that uses it returns that very object; if it returns another array,
  the front end copies.
* ``seq_major`` says that the caller holds ``(batch, seq, heads, dim)`` arrays,
  so new results should be laid out that way in memory (see `allocate`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from portakern._threads import get_num_threads as get_num_threads

Array: TypeAlias = Any
"""An array of any library. The array API standard has no static type."""

LOWEST = {
    "float16": -65504.0,
    "bfloat16": -3.3895313892515355e38,
    "float32": -3.4028234663852886e38,
    "float64": -1.7976931348623157e308,
}
"""The float dtypes, each with the finite value at which a mask hides a key."""


class DeclinedError(Exception):
    """A back end cannot run here, or cannot run this call, and wrote nothing.

    The message is the reason, with the cure where there is one.
    """


class KeyRange(NamedTuple):
    """The keys a query may see: causal, window, offset, padding and packing in one.

    Query ``i`` of batch row ``b`` sees the keys from
    ``max(i + band_start, start, starts[b, i])`` up to but not including
    ``min(i + band_stop, stop, stops[b, i])``, which may be none.
    """

    band_start: int  # within [-q_len, kv_len]
    band_stop: int  # within [-q_len, kv_len]
    start: int  # within [0, kv_len]
    stop: int  # within [0, kv_len]
    starts: Array | None  # (batch|1, q_len|1), int32 or int64, within [0, kv_len]
    stops: Array | None  # likewise

    def span(self, first_query: int, query_stop: int) -> tuple[int, int]:
        """Bound the keys that a run of queries sees, by the scalars alone."""
        start = max(first_query + self.band_start, self.start)
        stop = min(query_stop - 1 + self.band_stop, self.stop)
        return start, max(start, stop)


class Scoring(NamedTuple):
    """How ``q . k`` becomes a logit: scale, cap, add a float mask, hide keys."""

    scale: float
    softcap: float | None
    mask: Array | None  # (batch|1, q_heads|1, q_len|1, kv_len|1), bool or any float
    keys: KeyRange


class RopeCall(NamedTuple):
    """Rotate one or two arrays, normalising first if there are weights. Gives each.

    Token ``t`` of batch row ``b`` uses table row ``positions[b, t]``, or
    ``offset + t`` when there are no positions. A position outside the table
    makes the token's rotated channels NaN.
    """

    xs: tuple[Array, ...]  # equal but for their heads and, rarely, their dtype
    cos: Array  # (batch|1, rows, rotary_dim / 2), any float
    sin: Array  # the same shape, any float
    positions: Array | None  # (batch|1, seq), int32 or int64; then cos has batch 1
    offset: int  # keeps every token inside the table
    interleaved: bool
    inverse: bool
    weights: tuple[Array, ...] | None  # for each x: (dim,) or (heads * dim,), any float
    eps: float
    seq_major: bool
    out: tuple[Array, ...] | None  # for each x: its shape and dtype


class AttentionCall(NamedTuple):
    """Gives ``(out, lse)``; ``lse`` may be None unless ``return_lse`` is set."""

    q: Array  # (batch, q_heads, q_len, head_dim)
    k: Array  # (batch, kv_heads, kv_len, head_dim); any float, not always q's
    v: Array  # (batch, kv_heads, kv_len, value_dim); k's dtype
    scoring: Scoring
    sinks: Array | None  # (q_heads,), in the sum dtype
    return_lse: bool  # (batch, q_heads, q_len), in the sum dtype
    unrounded: bool  # the result has the sum dtype instead of q's
    seq_major: bool
    out: Array | None


class BackwardCall(NamedTuple):
    """Gives ``(dq, dk, dv)``, typed like q, k and v."""

    q: Array
    k: Array
    v: Array
    scoring: Scoring
    result: Array  # the forward call's; q's dtype or the sum dtype
    dout: Array  # shaped like result; q's dtype or the sum dtype
    lse: Array  # (batch, q_heads, q_len), in the sum dtype
    dlse: Array | None  # like lse
    unrounded: bool  # all three gradients have the sum dtype
    seq_major: bool


class IndexerCall(NamedTuple):
    """Gives ``(indices, scores)``, each ``(batch, kv_heads, q_len, top_k)``.

    ``scores`` may be None unless ``return_scores`` is set.
    """

    q: Array
    k: Array  # kv_len fits int32
    weights: Array  # (batch, q_heads, q_len), any float
    keys: KeyRange
    top_k: int  # at least 1; may exceed kv_len
    return_scores: bool


class SparseCall(NamedTuple):
    """Gives ``(out, lse)`` like `AttentionCall`.

    A negative index is an unused slot. One of ``kv_len`` or more makes ``out``
    and ``lse`` NaN for the query heads that read it.
    """

    q: Array
    k: Array
    v: Array
    indices: Array  # (batch, kv_heads|1, q_len, n), int32 or int64
    scale: float
    sinks: Array | None
    return_lse: bool
    unrounded: bool
    seq_major: bool
    out: Array | None


Call: TypeAlias = RopeCall | AttentionCall | BackwardCall | IndexerCall | SparseCall
Results: TypeAlias = tuple[Array, ...]


class Backend(Protocol):
    """The functions of a back-end module. Each may raise `DeclinedError`.

    Importing the module must succeed even where its dependencies are missing.
    """

    def describe(self) -> str:
        """Say in a line what the back end runs on here, or decline."""

    def rope(self, call: RopeCall) -> Results: ...

    def attention(self, call: AttentionCall) -> Results: ...

    def attention_backward(self, call: BackwardCall) -> Results: ...

    def lightning_indexer(self, call: IndexerCall) -> Results: ...

    def sparse_attention(self, call: SparseCall) -> Results: ...


class Exchange(NamedTuple):
    """Functions that share host memory with a tensor library. They trust their types.

    ``view(tensor, storage, storage_offset)`` returns a NumPy array that holds the
    storage, whose `len` counts bytes. It returns None if the tensor has no data,
    overruns the storage, or has a dtype that no call takes.

    ``adopt(array)`` returns a tensor that holds a new, writable NumPy array.
    """

    view: Callable[[Array, Any, int], Array | None]
    adopt: Callable[[Array], Array]


class PreparingBackend(Backend, Protocol):
    """A back end whose calls can be so short that planning them again would show."""

    def prepare_attention(self, call: AttentionCall) -> Callable[..., Results]:
        """Return `attention` as a function of q, k, v and out, which it does not keep.

        They will have the shapes and dtypes of the call's, and k and v its strides.
        """

    def prepare_rope(self, call: RopeCall) -> Callable[..., Array]:
        """Likewise return `rope` as a function of x, cos, sin, offset and out.

        The call has a single input and no positions. If it has a weight, that comes
        last. If `out` is given, its last axis is contiguous.
        """

    def prepare_exchange(self, exchange_api: object) -> Exchange:
        """Serve the tensors whose ``__dlpack_c_exchange_api__`` this is."""


# Keyed by type too: some libraries' dtypes hash like NumPy's and warn if compared.
_dtype_names: dict[tuple[type, Any], str] = {}


def dtype_name(array: Array) -> str:
    """Name an array's dtype as NumPy would, whichever library it is from."""
    dtype = array.dtype
    key = type(dtype), dtype
    try:
        return _dtype_names[key]
    except KeyError:
        name = getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]
        return _dtype_names.setdefault(key, name)


def sum_dtype(dtype: str) -> str:
    """Name the dtype in which sums run when ``x`` or ``q`` has this one."""
    return "float64" if dtype == "float64" else "float32"


def allocate(
    empty: Callable[[tuple[int, ...], Any], Array],
    shape: tuple[int, ...],
    dtype: Any,
    seq_major: bool,
) -> Array:
    """Make a ``(batch, heads, seq, dim)`` result, contiguous in the caller's layout."""
    if not seq_major:
        return empty(shape, dtype)
    batch, heads, seq, dim = shape
    return empty((batch, seq, heads, dim), dtype).swapaxes(1, 2)
