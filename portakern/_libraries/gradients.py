"""How each operation is differentiated, in any framework.

Plain RoPE and attention have kernels for their gradients. Every other gradient is
the framework's own, taken through the portable back end during the backward pass.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple, TypeAlias

from portakern._contract import (
    Array,
    AttentionCall,
    BackwardCall,
    Call,
    IndexerCall,
    Results,
    RopeCall,
)
from portakern._libraries import Library
from portakern._records import arrays_in, map_arrays, with_arrays

# jax.vjp, or its like
Vjp: TypeAlias = Callable[..., Any]


class Pullback(NamedTuple):
    """The backward pass of one call. It holds no arrays, only their places."""

    library: Library
    vjp: Vjp
    backend: str | None
    form: Call  # the call, with `...` for each array
    wanted: tuple[bool, ...]  # for each array: is its gradient needed?

    @property
    def has_kernel(self) -> bool:
        wanted = with_arrays(self.form, self.wanted)
        if isinstance(wanted, RopeCall):
            return wanted.weights is None and not (wanted.cos or wanted.sin)
        return isinstance(wanted, AttentionCall) and not wanted.scoring.mask

    def to_save(self, arrays: Sequence[Array], results: Results) -> list[Array | None]:
        """Pick what the backward pass reads. The caller may overwrite the rest."""
        if not self.has_kernel:
            return list(arrays)
        if isinstance(self.form, RopeCall):
            return [None, *arrays[1:]]
        return [*arrays, *results]

    def __call__(self, saved: Sequence[Array], douts: Results) -> list[Array | None]:
        """Return a gradient for each array that is wanted, and None for the others."""
        arrays, results = saved[: len(self.wanted)], saved[len(self.wanted) :]
        call = with_arrays(self.form, arrays)
        if not self.has_kernel:
            return self._by_array_code(arrays, douts)
        if isinstance(call, RopeCall):
            undo = call._replace(xs=douts, inverse=not call.inverse)
            gradients = list(self.library.run(undo, self.backend))
        else:
            assert isinstance(call, AttentionCall)
            gradients = self._of_attention(call, results, douts)
        return [gradients[i] if x else None for i, x in enumerate(self.wanted)]

    def _of_attention(
        self, call: AttentionCall, results: Sequence[Array], douts: Results
    ) -> list[Array | None]:
        (out, lse), (dout, dlse) = results, douts
        inputs = call.q, call.k, call.v, call.scoring
        backward = BackwardCall(*inputs, out, dout, lse, dlse, False, call.seq_major)
        gradients = list(self.library.run(backward, self.backend))
        if call.sinks is None or not self.wanted[-1]:
            return gradients
        xp = self.library.xp
        out, dout = xp.astype(out, lse.dtype), xp.astype(dout, lse.dtype)
        # The row of a query that sees no key may be padding, with any dout.
        dout = xp.where((out == 0) & ~xp.isfinite(dout), 0.0, dout)
        delta = xp.sum(dout * out, axis=-1) - dlse
        shares = xp.exp(call.sinks[:, None] - xp.where(lse == -inf, 0.0, lse))
        others = [None] * len(arrays_in(call.scoring))
        return [*gradients, *others, -xp.sum(shares * delta, axis=(0, 2))]

    def _by_array_code(
        self, arrays: Sequence[Array], douts: Results
    ) -> list[Array | None]:
        places = [i for i, wanted in enumerate(self.wanted) if wanted]
        floats = slice(1 if isinstance(self.form, IndexerCall) else 0, None)

        def compute(*variables: Array) -> Results:
            given = dict(enumerate(arrays)) | dict(zip(places, variables, strict=True))
            call = with_arrays(self.form, given.values())
            return self.library.attempt(call, "portable")[floats]

        _, pull = self.vjp(compute, *(arrays[i] for i in places))
        gradients = dict(zip(places, pull(douts[floats]), strict=True))
        return [gradients.get(i) for i in range(len(arrays))]


def form_of(call: Call) -> Call:
    """Drop a call's arrays. What is left is hashable, and `with_arrays` refills it."""
    return map_arrays(lambda _: ..., call)
