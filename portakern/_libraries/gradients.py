"""How each operation is differentiated, in any framework.

A record's backward rule gives some gradients by a kernel, and `formulas` gives others.
The rest are the framework's own, taken through the portable back end during the
backward pass, after a warning.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from portakern._contract.calls import (
    AttentionCall,
    BackwardCall,
    BackwardRule,
    Call,
    KeyValues,
    Results,
    RopeCall,
)
from portakern._contract.dtypes import FLOATS, Array, acc_dtype, dtype_name
from portakern._contract.fields import arrays_of, replace
from portakern._contract.lists import is_sparse
from portakern._dispatch import Route, supports, warn_once
from portakern._libraries.base import FLOAT8, Library
from portakern._libraries.formulas import of_norm, of_sinks

# Beside q, k and v, attention's rule leads to these. Each addend has its own flag.
_ADDENDS = {"bias": "return_dbias", "mask": "return_dmask"}
_EXTRAS = (*_ADDENDS, "sinks")
_TABLES = ("cos", "sin")

OF_SLOPES = (
    "alibi_slopes must be constants, got an array whose gradient is asked for; "
    "pass it through detach() or jax.lax.stop_gradient, or to learn the slopes, "
    "pass -slopes[None, :, None, None] * distances as bias=, with q's rank"
)
OF_FLOAT8 = (
    "k and v in float8_e4m3fn must be constants, as their gradient would round to zero "
    "in that dtype; pass them through detach() or jax.lax.stop_gradient"
)


def with_constant_float8(library: Library, call: Call) -> Call:
    """Have the library refuse a gradient for float8 keys and values."""
    if isinstance(call, RopeCall) or dtype_name(call.kv.k) != FLOAT8:
        return call
    k, v = (x if x is None else library.constant(x, OF_FLOAT8) for x in call.kv[:2])
    return replace(call, k=k, v=v)


def needs_rest(call: Call) -> bool:
    """Say whether a backward pass needs the rest of ``lse``, as a third result.

    It can refine a coarse ``lse`` by itself, unless a sink has a share of it.
    """
    has_kernel = isinstance(call, AttentionCall) and call.backward_rule is not None
    return has_kernel and "sinks" in arrays_of(call)


def gives_rest(backend: str, call: Call) -> bool:
    """Say whether a back end can. One that cannot is not asked, so that it runs."""
    forward = "sparse_attention" if is_sparse(call) else "attention"
    return supports(backend, forward, "return_rest")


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
            raise TypeError(OF_SLOPES)
        if (rule := self._rule(self.blank)) is None:
            return arrays, ()
        if rule.linear:
            return {n: x for n, x in arrays.items() if n not in rule.fields}, ()
        return arrays, results

    def __call__(
        self, arrays: Mapping[str, Array], results: Results, douts: Results
    ) -> dict[str, Array]:
        """Return the wanted gradients, given what `to_save` picked.

        Results that it picked and that are left out are made again.
        """
        call = replace(self.blank, **arrays)
        if (rule := self._rule(call)) is not None:
            if not (results or rule.linear):
                results = self._run(call)
            gradients = self._by_rule(rule, arrays, results, douts)
        elif isinstance(call, RopeCall) and not {*self.wanted} & {*_TABLES}:
            gradients = self._through_norms(call, douts)
        else:
            return self._by_array_code(call, [arrays[n] for n in self.wanted], douts)
        return {name: gradients[name] for name in self.wanted}

    def _run(self, call: Call) -> Results:
        return self.library.prepare(self.backend)(call)

    def _by_rule(
        self,
        rule: BackwardRule,
        arrays: Mapping[str, Array],
        results: Results,
        douts: Results,
    ) -> dict[str, Array]:
        rest = results[2] if len(results) > 2 else None  # Its derivative is zero.
        xp, results, douts = self.library.xp, results[:2], douts[:2]
        backward = replace(rule.build(results, douts), lse_rest=rest)
        gradients: dict[str, Array] = {}
        # A call gives one addend's gradient, and all of the others each time.
        for addend in [name for name in _ADDENDS if name in self.wanted] or [""]:
            flags = {_ADDENDS[addend]: True} if addend else {}
            computed = self._run(replace(backward, **flags))
            gradients.update(zip(rule.fields, computed, strict=False))
            if addend:
                dtype = arrays[addend].dtype
                gradients[addend] = xp.astype(computed[-1], dtype, copy=False)
        if "sinks" in self.wanted:
            gradients["sinks"] = of_sinks(xp, arrays["sinks"], results, rest, douts)
        return gradients

    def _through_norms(self, call: RopeCall, douts: Results) -> dict[str, Array]:
        xp, gradients = self.library.xp, dict[str, Array]()
        undo = call._replace(
            inverse=not call.inverse, k=None, q_weight=None, k_weight=None, eps=None
        )
        for name, (x, weight, _), dout in zip("qk", call.parts, douts, strict=True):
            names = name, f"{name}_weight"
            if {*names} & {*self.wanted}:
                # The kernel rounds its result to the dtype of what it is given.
                dout = xp.astype(dout, getattr(xp, acc_dtype(x)), copy=False)
                (dout,) = self._run(undo._replace(q=dout))
                pair = of_norm(xp, x, weight, call.eps or 0.0, dout)
                gradients.update(zip(names, pair, strict=True))
        return gradients

    def _warn_of_replay(self, call: Call) -> None:
        if self.backend == "portable":  # as it always is for attention_weights
            return
        operation = call.name
        names = ["out" if n == "result" else n for n in self.wanted if n != "lse_rest"]
        if isinstance(call, RopeCall):
            operation = "rope" if call.q_weight is None else "qk_norm_rope"
            names = [name for name in names if name in _TABLES]
        elif isinstance(call, BackwardCall):
            operation += " (a second derivative of attention)"
        warn_once(
            f"no kernel gives the gradient of {operation} with respect to "
            + ", ".join(names)
        )

    def replay(self, call: Call) -> Callable[..., Results]:
        """Give the call's float results as array code of the wanted arrays."""
        self._warn_of_replay(call)
        xp = self.library.xp
        gathers = not {"indices", "block_table"}.isdisjoint(arrays_of(call))

        def summable(name: str, x: Array) -> Array:
            # Many queries may gather one row, and half precision cannot hold the sum.
            is_half = gathers and name in KeyValues._fields and x.dtype.itemsize == 2
            return xp.astype(x, xp.float32) if is_half else x

        def compute(*variables: Array) -> Results:
            pairs = zip(self.wanted, variables, strict=True)
            varied = replace(call, **{name: summable(name, x) for name, x in pairs})
            results = self.library.attempt(Route(None), varied, "portable")
            # The gradients of k and v were widened with them.
            return tuple(
                xp.astype(results[i], getattr(xp, result.dtype), copy=False)
                for i, result in enumerate(call.results)
                if result.dtype in FLOATS
            )

        return compute

    def _by_array_code(
        self, call: Call, inputs: list[Array], douts: Results
    ) -> dict[str, Array]:
        floats = [i for i, result in enumerate(call.results) if result.dtype in FLOATS]
        _, pull = self.vjp(self.replay(call), *inputs)
        gradients = pull(tuple([douts[i] for i in floats]))
        return dict(zip(self.wanted, gradients, strict=True))
