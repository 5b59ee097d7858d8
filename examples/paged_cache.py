"""A pool of pages: who uses each, and attention over what they hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

import portakern as pk
from examples.smollm import Array, Model

PAGE_SIZE = 16


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens need not be run again

    @property
    def pages_needed(self) -> int:
        # The answer's last token is never fed back.
        return -(-(len(self.prompt) + self.max_tokens - 1) // PAGE_SIZE)


class Allocator:
    """Lends pages, and lends the same ones to prompts that begin alike."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.free = list(range(pages))
        self.users = Counter[int]()
        # A page's keys depend on every token before it, so all of those name it.
        self.by_prefix: dict[tuple[int, ...], int] = {}

    def reserve(self, request: Request) -> bool:
        """Give a request every page that it can come to need, or else none."""
        # Only full pages are shared, so no one writes to another's. The prompt's
        # last token is left out: it must be run, to get the first of the answer.
        ends = range(PAGE_SIZE, len(request.prompt), PAGE_SIZE)
        prefixes = [tuple(request.prompt[:end]) for end in ends]
        shared = [self.by_prefix[x] for x in prefixes if x in self.by_prefix]
        missing = request.pages_needed - len(shared)
        if missing > len(self.free):
            return False
        request.pages = shared + [self.free.pop() for _ in range(missing)]
        request.cached = len(shared) * PAGE_SIZE
        self.users.update(request.pages)
        self.by_prefix.update(zip(prefixes, request.pages, strict=False))
        return True

    def release(self, request: Request) -> None:
        self.users -= Counter(request.pages)
        self.free += [page for page in request.pages if page not in self.users]
        self.by_prefix = {x: p for x, p in self.by_prefix.items() if p in self.users}
        request.pages = []


class PagedCache:
    """Every layer's keys and values, as (layer, pages, page_size, kv_heads, dim)."""

    def __init__(self, model: Model, pages: int, dtype: str = "float32") -> None:
        self.model, self.dtype = model, dtype
        shape = 2, model.layers, pages, PAGE_SIZE, model.kv_heads, model.head_dim
        self.keys, self.values = np.empty(shape, dtype)
        self.k_scales, self.v_scales = np.empty(shape[:-1], np.float32)

    def forward(self, requests: Sequence[Request]) -> list[Array]:
        """Run each request's uncached tokens, and return their hidden states."""
        new = [(r.prompt + r.answer)[r.cached :] for r in requests]
        lengths = [len(r.prompt) + len(r.answer) for r in requests]
        positions = np.concat([*map(np.arange, (r.cached for r in requests), lengths)])

        # The requests lie end to end, among the queries and in one flat table.
        table = np.concat([r.pages for r in requests])
        cu_q = np.cumsum([0, *map(len, new)])
        cu_k = np.cumsum([0, *(len(r.pages) * PAGE_SIZE for r in requests)])
        start, stop = pk.packed_key_range(cu_q, cu_k, k_lengths=lengths, causal=True)
        entries, rows = np.divmod(start + positions, PAGE_SIZE)
        slots = table[entries], rows

        def write_and_attend(layer: int, q: Array, k: Array, v: Array) -> Array:
            k_scale = v_scale = None
            if self.keys.itemsize == 1:
                k_scale, v_scale = self.k_scales[layer], self.v_scales[layer]
                k, k_scale[slots] = pk.quantize(k, self.dtype)
                v, v_scale[slots] = pk.quantize(v, self.dtype)
            # Writing comes first, so a prefix can be shared in the step that fills it.
            self.keys[layer][slots], self.values[layer][slots] = k, v
            out: Array = pk.attention(
                q,
                self.keys[layer],
                self.values[layer],
                key_range=(start, stop),
                block_table=table,
                k_scale=k_scale,
                v_scale=v_scale,
                layout="bshd",
            )
            return out

        hidden = self.model.hidden_states(np.concat(new), positions, write_and_attend)
        for request, length in zip(requests, lengths, strict=True):
            request.cached = length
        return np.split(hidden, cu_q[1:-1])
