"""Keep apart the documents that are packed into one row."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from portakern._arguments.frame import one_of
from portakern.integrations._choice import Choice
from portakern.integrations._keywords import chooses_keys
from portakern.integrations._range_mask import RangeMask
from portakern.integrations._values import holds_anywhere, is_readable, require

_OFFSETS = "cu_seq_lens_q and cu_seq_lens_k"


class Documents(NamedTuple):
    """The document of each query and key. Numbers never fall along a row."""

    queries: Tensor  # (batch, q_len)
    keys: Tensor  # (batch, kv_len)
    width: Tensor | int  # how many of a row's keys were described

    def key_range(self) -> tuple[Tensor, Tensor]:
        start = torch.searchsorted(self.keys, self.queries)
        return start, torch.searchsorted(self.keys, self.queries, right=True)

    def positions(self, stop: Tensor) -> Tensor:
        """Give each query's own key: a document's queries are its newest tokens."""
        ends = torch.searchsorted(self.queries, self.queries, right=True)
        return stop - ends + torch.arange(ends.shape[1], device=ends.device)


class _Layer(NamedTuple):
    reads_text: bool
    slides: bool  # Its cache may keep only the newest keys.
    cuts: bool  # It may have cut its mask down to the newest queries, as Gemma 4 does.


def find_documents(
    module: Any, query: Tensor, key: Tensor, mask: Choice | Tensor | None, options: Any
) -> Documents | None:
    """Read the packing from a call's keywords, and refuse what cannot be kept apart."""
    cu_q, cu_k, labels = (
        options.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
    )
    reads_text = _reads_text(module)
    batch, q_len, kv_len = query.shape[0], query.shape[2], key.shape[2]
    by_offsets = cu_q is not None or cu_k is not None
    by_labels = reads_text and isinstance(labels, Tensor) and labels.ndim == 2
    if batch * q_len * kv_len == 0 or _reads_another_input(module):
        return None
    if not (by_offsets or by_labels):
        if isinstance(mask, RangeMask) and getattr(module, "is_causal", False):
            _warn_if_only_positions_are_packed(mask, options.get("position_ids"))
        return None
    if by_offsets:
        cu_q, cu_k = _check_offsets(cu_q, cu_k, key.device)
        # One document is no packing, nor is one in each row when decoding.
        if len(cu_q) == 2 or (q_len == 1 and len(cu_q) == batch + 1):
            return None

    visible = _Visible(mask, batch, q_len, kv_len, key.device)
    seen = visible.keys()
    if by_offsets:
        slides = options.get("sliding_window") is not None
        layer = _Layer(reads_text, slides, cuts=not isinstance(mask, RangeMask | None))
        documents = _from_offsets(cu_q, cu_k, seen, q_len, layer)
    else:
        documents = _from_labels(labels.to(key.device), batch, q_len, kv_len)

    # Narrowing a mask cannot always mend it. Then it must part the documents itself.
    name = _OFFSETS if by_offsets else "seq_idx"
    described = torch.arange(kv_len, device=key.device) < documents.width
    complete = ~(seen & ~described).any()
    is_sparse = isinstance(mask, Choice) or chooses_keys(options)
    is_chunked = _is_chunked(module, q_len, kv_len)
    if not (is_sparse or is_chunked) and kv_len == q_len:
        return documents
    parted = ~visible.crosses(documents, described)
    if is_sparse:
        require(
            parted,
            f"portakern cannot apply {name} to this model's sparse choice of keys, "
            "which crosses documents; give each document a row of its own",
        )
    if is_chunked:
        require(
            parted,
            f"portakern cannot apply {name} to this model's chunked attention; pass "
            "restarting position_ids, use_cache=False and no attention_mask",
        )
    require(
        complete | parted,
        f"{name} must describe every key, cached ones included; or else pass "
        "restarting position_ids, use_cache=False and no attention_mask",
    )
    return Documents(documents.queries * complete, documents.keys * complete, kv_len)


def _reads_text(module: Any) -> bool:
    """Some models also hand the text's packing to their image and audio encoders."""
    config, causal = getattr(module, "config", None), getattr(module, "is_causal", None)
    return config is None or hasattr(config, "vocab_size") or bool(causal)


def _reads_another_input(module: Any) -> bool:
    """Cross-attention to images gets the text's packing, which its keys lack."""
    config = getattr(module, "config", None)
    # After an encoder, the same offsets have parted the keys too.
    flags = (getattr(config, x, False) for x in ("is_encoder_decoder", "is_decoder"))
    if not hasattr(config, "vocab_size") or any(flags):
        return False
    by_name = "CrossAttention" in type(module).__name__
    return bool(getattr(module, "is_cross_attention", by_name))


def _warn_if_only_positions_are_packed(mask: RangeMask, positions: Any) -> None:
    """A restart that the mask does not part may be meant, so the result stays."""
    if not isinstance(positions, Tensor) or not is_readable(positions):
        return
    start, stop = mask.key_range
    fits = positions.shape in (start.shape, start[:1].shape)
    if mask.met_positions or not fits or start.shape[1] < 3:
        return
    mask.met_positions = True  # Layers share a mask, and each look stalls a device.
    positions = positions.to(start.device)
    here, highest = positions[:, 1:-1], positions.cummax(1).values[:, :-2]
    # Padding may also have the first position, but does not count on from it.
    restarts = (here <= positions[:, :1]) & (here < highest)
    restarts = restarts & (positions[:, 2:] == here + 1)
    sees_back = (start[:, 1:-1] < stop[:, :-2]) & (stop[:, :-2] < stop[:, 1:-1])
    if holds_anywhere(restarts & sees_back):
        warnings.warn(
            "position_ids restart within a row, but the documents there see each "
            f"other; pass use_cache=False and no attention_mask, or else {_OFFSETS}, "
            "if the model hands those on to attention",
            stacklevel=2,
        )


def _is_chunked(module: Any, q_len: int, kv_len: int) -> bool:
    """Chunks depend on where in its row a document lies."""
    config = getattr(module, "config", None)
    chunk = getattr(config, "attention_chunk_size", None)
    # A cache keeps no more than a chunk, however long the row is.
    if chunk is None or kv_len < chunk or q_len == kv_len == chunk:
        return False
    kinds = getattr(config, "layer_types", None)
    layer = getattr(module, "layer_idx", None)
    return kinds is None or layer is None or kinds[layer] == "chunked_attention"


def _check_offsets(cu_q: Any, cu_k: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    given = cu_k if cu_q is None else cu_q, cu_q if cu_k is None else cu_k
    # A data loader may have added a batch axis.
    q, k = (torch.as_tensor(x, device=device).squeeze(0) for x in given)
    integers = all(not x.is_floating_point() and x.dtype != torch.bool for x in (q, k))
    if not integers or q.ndim != 1 or q.shape != k.shape or len(q) < 2:
        raise ValueError(
            f"{_OFFSETS} must be integers of one shape (documents + 1,), got "
            f"{q.dtype} {tuple(q.shape)} and {k.dtype} {tuple(k.shape)}"
        )
    both = torch.stack([q, k]).long()
    ordered = (both[:, 0] == 0).all() & (both.diff() >= 0).all()
    require(ordered, f"{_OFFSETS} must start at 0 and never fall")
    return q.long().contiguous(), k.long().contiguous()


def _from_offsets(
    cu_q: Tensor, cu_k: Tensor, seen: Tensor, q_len: int, layer: _Layer
) -> Documents:
    """Place each query and key in the count that runs through all the rows."""
    (batch, kv_len), (reads_text, slides, cuts) = seen.shape, layer
    rows, queries, keys = (
        torch.arange(n, device=seen.device) for n in (batch, q_len, kv_len)
    )
    rows, same = rows[:, None], (cu_q == cu_k).all()

    # Either the offsets count every slot, padding included...
    q_width, k_width = cu_q[-1] // batch, cu_k[-1] // batch
    skipped, dropped = q_width - q_len, (k_width - kv_len).clamp(min=0)
    row_starts = (cu_q == rows * q_width) & (cu_k == rows * k_width)
    fits = (
        row_starts.any(-1).all()
        & (cu_q[-1] % batch + cu_k[-1] % batch == 0)
        & ((skipped == 0) | (skipped > 0) & same & (dropped == 0) & cuts)
        & ((dropped == 0) | bool(slides and kv_len > q_len))
        & ((k_width >= kv_len) | bool(reads_text and kv_len > q_len))
    )
    q_places = rows * q_width + skipped + queries
    k_places = rows * k_width + dropped + keys
    width = k_width - dropped

    # ...or only real tokens. What a single row has left over is one more document.
    if reads_text and kv_len >= q_len:
        real = seen & (keys < q_len)
        places = real.flatten().cumsum(0).view(batch, kv_len) - 1
        q_places = q_places.where(fits, places[:, :q_len])
        k_places, width = k_places.where(fits, places), width.where(fits, q_len)
        ends = places[:, -1:] + 1
        whole_rows = (cu_q == ends).any(-1).all() & (cu_q[-1] == ends[-1, 0])
        fits = fits | same & (cu_q[-1] <= ends[0, 0] if batch == 1 else whole_rows)
    if reads_text:
        # For several beams, generate repeats each offset of a single document.
        lone = same & (cu_q.diff().count_nonzero() == 1)
        require(
            fits | lone,
            f"{_OFFSETS} do not fit this layer's queries and keys; they must count "
            "through the rows of the batch, with no document in two rows, and be "
            "made anew for each step of decoding",
        )
    return Documents(
        torch.searchsorted(cu_q, q_places, right=True) * fits,
        torch.searchsorted(cu_k, k_places, right=True) * fits,
        width.where(fits, kv_len),
    )


def _from_labels(labels: Tensor, batch: int, q_len: int, kv_len: int) -> Documents:
    """Start a document wherever the label changes."""
    width = labels.shape[1]
    if not one_of(labels.shape[0], 1, batch) or not q_len <= width <= kv_len:
        raise ValueError(
            f"seq_idx must have shape ({batch}, {q_len}), got {tuple(labels.shape)}"
        )
    numbers = (labels.diff(prepend=labels[:, :1]) != 0).cumsum(-1).expand(batch, -1)
    keys = torch.cat([numbers, numbers[:, -1:].expand(-1, kv_len - width)], 1)
    return Documents(numbers[:, width - q_len :].contiguous(), keys, width)


class _Visible:
    """What a mask lets each query see, kept as ranges where it came as ranges."""

    def __init__(
        self, mask: Any, batch: int, q_len: int, kv_len: int, device: torch.device
    ) -> None:
        self.shape = batch, q_len, kv_len
        self.dense: Tensor | None = None
        if mask is None:
            start = torch.zeros(batch, q_len, dtype=torch.long, device=device)
            self.ranges = start, start + kv_len
        elif isinstance(mask, Choice):
            self.ranges = mask.span()
        elif isinstance(mask, RangeMask) and mask.is_intact(q_len, kv_len):
            start, stop = (x.expand(batch, -1) for x in mask.key_range)
            self.ranges = start, stop
            self.dense = None if mask.holes is None else mask.holes[:, 0]
        else:
            mask = mask[..., :kv_len]
            if mask.dtype != torch.bool:
                mask = mask > torch.finfo(mask.dtype).min
            self.dense = mask.any(1) if mask.ndim == 4 else mask

    def keys(self) -> Tensor:
        """Mark the ``(batch, kv_len)`` keys that some query sees."""
        batch, _, kv_len = self.shape
        if self.dense is not None:
            return self.dense.expand(self.shape).any(1)
        start, stop = self.ranges
        edges, ones = start.new_zeros(batch, kv_len + 1), torch.ones_like(start)
        edges = edges.scatter_add(1, start, ones).scatter_add(1, stop, -ones)
        return edges.cumsum(1)[:, :-1] > 0

    def crosses(self, documents: Documents, described: Tensor) -> Tensor:
        """Say whether any query sees into another document."""
        if self.dense is not None:
            other = documents.queries[..., None] != documents.keys[:, None]
            return (self.dense & other & described).any()
        (start, stop), (first, last) = self.ranges, documents.key_range()
        return ((start < stop) & ((start < first) | (stop > last))).any()
