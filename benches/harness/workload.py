"""A call to measure: its shape, its inputs, and how much work it is.

This module imports no peer, so that a fresh process can use it at little cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import portakern as pk

Array: TypeAlias = NDArray[Any]
Inputs: TypeAlias = dict[str, Array]

ROTATIONS = ("rope", "qk_norm_rope")
_MASK_DENSITY = 0.8


@dataclass(frozen=True)
class Workload:
    operation: str  # the name of a public function
    batch: int
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    dtype: str = "float32"
    layout: Literal["bhsd", "bshd"] = "bhsd"
    causal: bool = False
    window: int | None = None  # how many keys before its own a query sees
    mask: Literal["bool", "float"] | None = None
    softcap: float | None = None
    interleaved: bool = False
    top_k: int = 0  # the indexer's winners, or sparse attention's keys per query
    grid: Sequence[int] = ()  # on which the tokens lie
    kernel_size: int = 0  # of a token's neighbourhood there, along each axis
    block_size: int = 1  # of the queries that share a list, and of the keys it names

    def __str__(self) -> str:
        heads, lengths = f"{self.q_heads}", f"{self.q_len}"
        if self.operation not in ("rope", "merge_attention"):
            heads += f"/{self.kv_heads}"
        if self.operation not in (*ROTATIONS, "merge_attention"):
            lengths += f" x {self.kv_len}"
        if self.grid:
            lengths = "grid " + " x ".join(map(str, self.grid))
        return f"{self.batch}, {heads}, {lengths}, {self.dim}"

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def is_backward(self) -> bool:
        return self.operation.endswith("_backward")

    @property
    def is_half(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    def key_range(self) -> tuple[Array, Array]:
        """Return each query's first visible key, and the one after its last."""
        ends = np.arange(self.kv_len - self.q_len, self.kv_len) + 1
        starts = np.zeros_like(ends)
        if self.window is not None:
            return np.maximum(ends - 1 - self.window, 0), ends
        return starts, ends if self.causal else starts + self.kv_len

    @property
    def pairs(self) -> int:
        """Count the query-key pairs in range, over all heads."""
        if self.operation == "sparse_attention":
            return self.batch * self.q_heads * self.q_len * self.top_k
        starts, stops = self.key_range()
        return self.batch * self.q_heads * int((stops - starts).sum())

    @property
    def flops(self) -> int:
        """Count the matrix products' arithmetic, for the pairs in range alone."""
        products = {"attention_backward": 5, "lightning_indexer": 1}
        return 2 * products.get(self.operation, 2) * self.pairs * self.dim

    def make_inputs(self) -> Inputs:
        """Draw the inputs. Main arrays are "bhsd" views of memory in `layout`."""
        rng = np.random.default_rng(0)
        queries = partial(self._draw_heads, rng, self.q_heads, self.q_len)
        keys = partial(self._draw_heads, rng, self.kv_heads, self.kv_len)
        inputs = {"q": queries()}
        if self.operation != "rope":
            inputs["k"] = keys()
        if "attention" in self.operation:
            inputs["v"] = keys()
        if self.operation == "attention_backward":
            inputs["dout"] = queries()
        if self.operation in ROTATIONS:
            inputs["cos"], inputs["sin"] = pk.rope_tables(
                self.q_len, self.dim, dtype=self.sum_dtype
            )
        if self.operation == "qk_norm_rope":
            inputs["q_weight"], inputs["k_weight"] = self._draw(rng, 2, self.dim)
        if self.operation == "lightning_indexer":
            inputs["weights"] = queries(dim=1)[..., 0]
        if self.operation == "sparse_attention":
            shape = self.batch, self.kv_heads, self.q_len
            picks = [
                rng.choice(self.kv_len, self.top_k, replace=False)
                for _ in np.ndindex(shape)
            ]
            inputs["indices"] = np.array(picks, np.int32).reshape(*shape, -1)
        if self.mask == "bool":
            inputs["mask"] = rng.random((self.q_len, self.kv_len)) < _MASK_DENSITY
            inputs["mask"][:, 0] = True  # Peers give NaN to a query that sees nothing.
        if self.mask == "float":
            inputs["mask"] = self._draw(rng, self.q_len, self.kv_len)
        return inputs

    def bind(
        self, inputs: Inputs, backend: str, forward_backend: str | None = None
    ) -> Callable[[], Any]:
        """Return portakern's public call on these inputs, ready to time."""
        arguments: dict[str, Any] = dict(inputs)
        for name in arguments.keys() & {"q", "k", "v", "dout", "weights"}:
            arguments[name] = self.in_layout(arguments[name])
        arguments |= {"layout": self.layout, "backend": backend}
        options = {
            "causal": self.causal,
            "window": None if self.window is None else (self.window, 0),
            "softcap": self.softcap,
            "interleaved": self.interleaved,
        }
        arguments |= {name: value for name, value in options.items() if value}
        if self.operation == "rope":
            arguments["x"] = arguments.pop("q")
        if self.operation == "lightning_indexer":
            arguments["top_k"] = self.top_k
        if self.operation == "attention_backward":
            dout = arguments.pop("dout")
            forward: Any = arguments | {"backend": forward_backend or backend}
            out, lse = pk.attention(**forward, return_lse=True)
            arguments |= {"dout": dout, "out": out, "lse": lse}
        return partial(getattr(pk, self.operation), **arguments)

    def in_layout(self, array: Array) -> Array:
        """View a "bhsd" array in `layout`, or the other way round."""
        return array.swapaxes(1, 2) if self.layout == "bshd" else array

    def _draw(self, rng: np.random.Generator, *shape: int) -> Array:
        dtype = ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype
        return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)

    def _draw_heads(
        self, rng: np.random.Generator, heads: int, seq: int, dim: int | None = None
    ) -> Array:
        middle = (seq, heads) if self.layout == "bshd" else (heads, seq)
        return self.in_layout(self._draw(rng, self.batch, *middle, dim or self.dim))
