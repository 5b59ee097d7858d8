"""The call records. A field's name is unique in its call, and saved programs hold it.

An array field declares its axes, which is all that batching, ``vmap`` and Dask know
of it. An axis marked ``?`` may have size 1, and then broadcasts. An option's default
means that it is not set. A block table and indices rename some axes: see
`fields.fields_of`.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeAlias

from portakern._contract.dtypes import Array, acc_dtype, dtype_name

# Marks the places that results may be written to, in their order. Those that no public
# call sets have a contiguous last axis.
WRITTEN = object()

Results: TypeAlias = tuple[Array, ...]
Queries: TypeAlias = Annotated[Array, "batch q_heads queries dim"]
Keys: TypeAlias = Annotated[Array, "batch kv_heads keys dim"]
PerKey: TypeAlias = Annotated[Array, "batch? kv_heads? keys?"]
PerQuery: TypeAlias = Annotated[Array, "batch q_heads queries"]
QueryIndex: TypeAlias = Annotated[Array, "batch? queries?"]
PerPair: TypeAlias = Annotated[Array, "batch? q_heads? queries? keys?"]
Lists: TypeAlias = Annotated[Array, "batch? kv_heads? queries slots"]


class Result(NamedTuple):
    """What a call will return, for compilers that must know before it runs."""

    shape: tuple[int, ...]
    dtype: str
    seq_major: bool = False


class BackwardRule(NamedTuple):
    """How a kernel gives some of a call's gradients."""

    build: Callable[[Results, Results], "Call"]  # from the results and their gradients
    fields: tuple[str, ...]  # whose gradients the results of that call are
    linear: bool = False  # It reads neither those fields nor the results.


class KeyValues(NamedTuple):
    """Keys and values, as they are stored. Only forward calls take a *cache*.

    If, and only if, k has 8 bits, each of k and v has a scale or a factor, and stands
    for its product with that, in the accumulation dtype.

    With a table, k, v and their scales are *pools*, with the axes ``pages`` and
    ``page_rows`` for ``batch`` and ``keys``. Key ``j`` of batch row ``b`` is row
    ``j % page_size`` of page ``block_table[b, j // page_size]``. A negative entry
    hides its keys. One past the pool gives them NaN scores, and is never followed.
    """

    k: Keys  # any float, not always q's, or one of `dtypes.EIGHT_BITS`
    v: Keys = None  # k's dtype
    block_table: Annotated[Array, "batch? entries"] = None
    k_scale: PerKey = None  # any float
    v_scale: PerKey = None
    k_factor: float | None = None  # one scale for all
    v_factor: float | None = None

    @property
    def is_cache(self) -> bool:
        options = self.block_table, self.k_scale, self.k_factor
        return any(option is not None for option in options)

    @property
    def is_empty(self) -> bool:
        return _any_empty(self.k, self.v, self.block_table)

    @property
    def kv_heads(self) -> int:
        heads: int = self.k.shape[-3]
        return heads

    @property
    def kv_len(self) -> int:
        length: int = self.k.shape[-2]
        if self.block_table is not None:
            length = length * self.block_table.shape[-1]
        return length

    @property
    def value_dim(self) -> int:
        dim: int = self.v.shape[-1]
        return dim


class KeyRange(NamedTuple):
    """The keys a query may see: causal, window, offset, padding and packing in one.

    Query ``i`` stands at ``p = i + q_offset``, or ``i + q_offsets[b, i]``. It sees key
    ``j`` if ``p - behind <= j <= p + ahead``, ``start <= j < stop`` and
    ``starts[b, i] <= j < stops[b, i]``. Nothing is clipped: see `key_range`.
    """

    q_offset: int | None = None  # None is kv_len - q_len
    behind: int | None = None
    ahead: int | None = None
    start: int | None = None
    stop: int | None = None
    q_offsets: QueryIndex = None
    starts: QueryIndex = None
    stops: QueryIndex = None


class Origin(NamedTuple):
    """Where a call begins in the user's call, which `KeyRange` counts from."""

    first_head: int = 0  # of q
    first_query: int = 0
    first_key: int = 0


class Scoring(NamedTuple):
    """How ``q . k`` becomes a weight.

    In order: scale, cap, add a float mask, add `bias`, subtract ``slope * abs(p - j)``,
    hide keys, take the softmax, and drop weights by the rule in `dropout`.
    """

    scale: float
    softcap: float | None = None
    mask: PerPair = None  # bool or any float, whose lowest value hides too
    keys: KeyRange = KeyRange()
    origin: Origin = Origin()
    bias: PerPair = None  # any float; only -inf hides, so narrowing it saturates
    alibi_slopes: Annotated[Array, "q_heads"] = None  # in the accumulation dtype
    dropout: float | None = None  # It comes with `batch_rows`, and a seed or seeds.
    seed: int | None = None
    seeds: Annotated[Array, "batch?"] = None  # int32 or int64, read as unsigned
    batch_rows: Annotated[Array, "batch"] = None  # their numbers in the user's call


class RopeCall(NamedTuple):
    """Rotate q, and k if there is one, normalising first if there are weights.

    Token ``t`` of batch row ``b`` uses table row ``positions[b, t]``, or else
    ``offset + offsets[b] + t``. Only those arrays can name a row outside the table,
    which makes the token's rotated channels NaN. With either, the tables have batch 1.
    """

    q: Queries
    cos: Annotated[Array, "batch? rows pairs"]  # any float
    sin: Annotated[Array, "batch? rows pairs"]
    offset: int
    offsets: Annotated[Array, "batch?"] = None
    positions: Annotated[Array, "batch? queries"] = None
    interleaved: bool = False
    inverse: bool = False
    k: Annotated[Array, "batch kv_heads queries dim"] = None  # rarely of another dtype
    q_weight: Annotated[Array, "channels"] = None  # dim or heads * dim of them
    k_weight: Annotated[Array, "channels"] = None
    eps: float | None = None
    seq_major: bool = False
    q_out: Annotated[Queries, WRITTEN] = None
    k_out: Annotated[Array, "batch kv_heads queries dim", WRITTEN] = None

    @property
    def name(self) -> str:
        return "rope"

    @property
    def parts(self) -> list[tuple[Array, Array | None, Array | None]]:
        """List the arrays to rotate, each with its weight and its destination."""
        q, k = (self.q, self.q_weight, self.q_out), (self.k, self.k_weight, self.k_out)
        return [q] if self.k is None else [q, k]

    @property
    def is_empty(self) -> bool:
        return 0 in self.cos.shape or any(0 in x.shape for x, _, _ in self.parts)

    @property
    def results(self) -> list[Result]:
        return [Result(x.shape, dtype_name(x), self.seq_major) for x, *_ in self.parts]

    @property
    def backward_rule(self) -> BackwardRule | None:
        def undo(_: Results, douts: Results) -> RopeCall:
            return self._replace(q=douts[0], inverse=not self.inverse)

        return BackwardRule(undo, ("q",), True) if self.q_weight is None else None


class AttentionCall(NamedTuple):
    """Gives ``(out, lse)``; ``lse`` may be None unless ``return_lse`` is set.

    `return_rest` goes with that, and adds what rounding took from ``lse``: see `lse`.

    With `indices`, a query sees only those keys of its *list* that are in its range,
    and a key counts as often as it is listed. Query ``i`` has list ``i // q_block``,
    and the index ``b`` stands for the keys from ``b * k_block`` to the next such
    multiple or ``kv_len``: see `lists`. A negative index is an unused slot. One past
    the keys gives NaN to all the list's queries, whatever else hides it. Beside the
    scale and the range, the scoring may then have only a bias, whose last axis counts
    slots, and that only without blocks.
    """

    q: Queries
    kv: KeyValues
    scoring: Scoring
    indices: Lists = None
    sinks: Annotated[Array, "q_heads"] = None  # in the accumulation dtype, as lse is
    return_lse: bool = False
    unrounded: bool = False  # The result has the accumulation dtype instead of q's.
    seq_major: bool = False
    out: Annotated[Queries, WRITTEN] = None
    lse_out: Annotated[PerQuery, WRITTEN] = None
    return_rest: bool = False
    rest_out: Annotated[PerQuery, WRITTEN] = None
    q_block: int | None = None  # None is 1
    k_block: int | None = None

    @property
    def name(self) -> str:
        return "attention" if self.indices is None else "sparse_attention"

    @property
    def is_empty(self) -> bool:
        return _any_empty(self.q, self.indices) or self.kv.is_empty

    @property
    def results(self) -> list[Result]:
        rows, wide = self.q.shape[:-1], acc_dtype(self.q)
        dtype = wide if self.unrounded else dtype_name(self.q)
        out = Result((*rows, self.kv.value_dim), dtype, self.seq_major)
        return [out, *[Result(rows, wide)] * (2 if self.return_rest else 1)]

    @property
    def backward_rule(self) -> BackwardRule | None:
        def build(results: Results, douts: Results) -> BackwardCall:
            (out, lse), (dout, dlse) = results, douts
            call = BackwardCall(*self[:3], out, dout, lse, dlse, False, self.seq_major)
            return call._replace(
                indices=self.indices, q_block=self.q_block, k_block=self.k_block
            )

        return None if self.kv.is_cache else BackwardRule(build, ("q", "k", "v"))


class BackwardCall(NamedTuple):
    """Gives ``(dq, dk, dv)``, typed like q, k and v.

    With `return_dbias` or `return_dmask`, never both, a fourth result is the logits'
    gradient, summed to that array's shape. It has the accumulation dtype.

    `indices` and the blocks are those of `AttentionCall`. An index past the keys makes
    its queries' ``dq`` NaN, and may do so to the other gradients that they add to.
    """

    q: Queries
    kv: KeyValues
    scoring: Scoring
    result: Queries  # the forward call's; in q's dtype or the accumulation dtype
    dout: Queries  # likewise
    lse: PerQuery  # in the accumulation dtype
    dlse: PerQuery = None
    unrounded: bool = False  # All three gradients have the accumulation dtype.
    seq_major: bool = False
    dq_out: Annotated[Queries, WRITTEN] = None
    dk_out: Annotated[Keys, WRITTEN] = None
    dv_out: Annotated[Keys, WRITTEN] = None
    dbias_out: Annotated[PerPair, WRITTEN] = None
    return_dbias: bool = False
    return_dmask: bool = False
    lse_rest: PerQuery = None  # If it is given, `lse` is not refined.
    indices: Lists = None
    q_block: int | None = None
    k_block: int | None = None

    @property
    def name(self) -> str:
        is_dense = self.indices is None
        return "attention_backward" if is_dense else "sparse_attention_backward"

    @property
    def addend(self) -> str | None:
        """Name the field whose gradient the fourth result is, if there is one."""
        return "bias" if self.return_dbias else "mask" if self.return_dmask else None

    @property
    def is_empty(self) -> bool:
        return _any_empty(self.q, self.indices) or self.kv.is_empty

    @property
    def results(self) -> list[Result]:
        wide = acc_dtype(self.q)
        results = [
            Result(x.shape, wide if self.unrounded else dtype_name(x), self.seq_major)
            for x in (self.q, self.kv.k, self.kv.v)
        ]
        if self.addend is not None:
            results.append(Result(getattr(self.scoring, self.addend).shape, wide))
        return results

    @property
    def backward_rule(self) -> None:
        return None


class WeightsCall(NamedTuple):
    """Gives ``(weights,)``, typed like q."""

    q: Queries
    kv: KeyValues  # It has no v.
    scoring: Scoring
    sinks: Annotated[Array, "q_heads"] = None  # in the accumulation dtype
    weights_out: Annotated[Array, "batch q_heads queries keys", WRITTEN] = None

    @property
    def name(self) -> str:
        return "attention_weights"

    @property
    def is_empty(self) -> bool:
        return _any_empty(self.q) or self.kv.is_empty

    @property
    def results(self) -> list[Result]:
        return [Result((*self.q.shape[:-1], self.kv.kv_len), dtype_name(self.q))]

    @property
    def backward_rule(self) -> None:
        return None


class IndexerCall(NamedTuple):
    """Gives ``(indices, scores)``; ``scores`` may be None unless it is asked for."""

    q: Queries
    kv: KeyValues  # It has no v, and kv_len fits int32.
    scoring: Scoring  # It only hides keys: the scale is 1.
    weights: PerQuery  # any float
    top_k: int  # It may exceed kv_len.
    return_scores: bool = False
    seq_major: bool = False  # of q and k; the results have one layout
    indices_out: Annotated[Array, "batch kv_heads queries slots", WRITTEN] = None
    scores_out: Annotated[Array, "batch kv_heads queries slots", WRITTEN] = None

    @property
    def name(self) -> str:
        return "lightning_indexer"

    @property
    def is_empty(self) -> bool:
        return _any_empty(self.q) or self.kv.is_empty or self.top_k == 0

    @property
    def results(self) -> list[Result]:
        *batch, _, q_len, _ = self.q.shape
        shape = *batch, self.kv.kv_heads, q_len, self.top_k
        return [Result(shape, "int32"), Result(shape, acc_dtype(self.q))]

    @property
    def backward_rule(self) -> None:
        return None


ListingCall: TypeAlias = AttentionCall | BackwardCall
KeyedCall: TypeAlias = AttentionCall | BackwardCall | WeightsCall | IndexerCall
Call: TypeAlias = RopeCall | KeyedCall


def _any_empty(*arrays: Array | None) -> bool:
    return any(array is not None and 0 in array.shape for array in arrays)
