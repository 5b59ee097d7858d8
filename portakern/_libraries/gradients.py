"""How each operation is differentiated, in any framework.

A record's backward rule gives some gradients by a kernel. Every other gradient is the
framework's own, taken through the portable back end during the backward pass.
"""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from portakern._contract.calls import BackwardRule, Call, Results
from portakern._contract.dtypes import FLOATS, Array
from portakern._contract.fields import replace
from portakern._dispatch import Route
from portakern._libraries.base import Library

# Beside q, k and v, attention's rule leads to these. Each addend has its own flag.
_ADDENDS = {"bias": "return_dbias", "mask": "return_dmask"}
_EXTRAS = (*_ADDENDS, "sinks")


def learnt_slopes() -> TypeError:
    return TypeError(
        "alibi_slopes must be constants, got an array whose gradient is asked for; "
        "pass it through detach() or jax.lax.stop_gradient, or to learn the slopes, "
        "pass -slopes[:, None, None] * distances as bias="
    )


class Pullback(NamedTuple):
    """The backward pass of one call. It knows arrays only by the names of fields."""

    library: Library
    vjp: Callable[..., Any]  # jax.vjp, or its like
    backend: str | None
    blank: Call  # the call, with a placeholder for each array
    wanted: tuple[str, ...]

    def _rule(self, call: Call) -> BackwardRule | None:
        rule = call.backward_rule
        return rule if rule and {*self.wanted} <= {*rule.fields, *_EXTRAS} else None

    def to_save(
        self, arrays: dict[str, Array], results: Results
    ) -> tuple[dict[str, Array], Results]:
        """Pick what the backward pass reads. The caller may overwrite the rest."""
        if "alibi_slopes" in self.wanted:
            raise learnt_slopes()
        if (rule := self._rule(self.blank)) is None:
            return arrays, ()
        if rule.linear:
            return {n: x for n, x in arrays.items() if n not in rule.fields}, ()
        return arrays, results

    def __call__(
        self, arrays: Mapping[str, Array], results: Results, douts: Results
    ) -> dict[str, Array]:
        """Return the wanted gradients, given what `to_save` picked."""
        call = replace(self.blank, **arrays)
        if (rule := self._rule(call)) is None:
            return self._by_array_code(call, [arrays[n] for n in self.wanted], douts)
        backward, gradients = rule.build(results, douts), {}
        for name in [name for name in _ADDENDS if name in self.wanted]:
            *computed, summed = self._run(replace(backward, **{_ADDENDS[name]: True}))
            dtype = arrays[name].dtype
            gradients[name] = self.library.xp.astype(summed, dtype, copy=False)
        if not gradients:
            computed = [*self._run(backward)]
        gradients.update(zip(rule.fields, computed, strict=True))
        if "sinks" in self.wanted:
            gradients["sinks"] = self._of_sinks(arrays["sinks"], *results, *douts)
        return {name: gradients[name] for name in self.wanted}

    def _run(self, call: Call) -> Results:
        return self.library.prepare(self.backend)(call)

    def _of_sinks(
        self, sinks: Array, out: Array, lse: Array, dout: Array, dlse: Array
    ) -> Array:
        xp = self.library.xp
        out, dout = xp.astype(out, lse.dtype), xp.astype(dout, lse.dtype)
        # The row of a query that sees no key may be padding, with any dout.
        dout = xp.where((out == 0) & ~xp.isfinite(dout), 0.0, dout)
        delta = xp.sum(dout * out, axis=-1) - dlse
        shares = xp.exp(sinks[:, None] - xp.where(lse == -inf, 0.0, lse))
        return -xp.sum(shares * delta, axis=(*range(lse.ndim - 2), -1))

    def _by_array_code(
        self, call: Call, inputs: list[Array], douts: Results
    ) -> dict[str, Array]:
        floats = [i for i, result in enumerate(call.results) if result.dtype in FLOATS]

        def compute(*variables: Array) -> Results:
            varied = replace(call, **dict(zip(self.wanted, variables, strict=True)))
            results = self.library.attempt(Route(None), varied, "portable")
            return tuple([results[i] for i in floats])

        _, pull = self.vjp(compute, *inputs)
        gradients = pull(tuple([douts[i] for i in floats]))
        return dict(zip(self.wanted, gradients, strict=True))
