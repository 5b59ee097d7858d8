"""The whole of examples/generate.py, with our attention and with NumPy's.

Here our threads share the cores with those of NumPy's BLAS. Nothing else differs
between the two models: both use portakern's RoPE.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benches.harness.checking import WrongResultError
from benches.harness.section import Row, Settings
from benches.harness.timing import Effort, take_turns
from benches.harness.workload import Array
from benches.peers.blocked_numpy import blocked_attention
from examples.generate import Cache, Llama
from examples.smollm import download

_LOGIT_TOLERANCE = 1e-3
_TURN_SECONDS = 0.4  # enough for a dozen decoded tokens
_PROMPT_ROUNDS = 5

CASES = {  # tokens in the cache, new tokens, and the target
    "2048-token prompt": (0, 2048, 1.15),
    "one token after 128": (128, 1, 1.0),
    "one token after 2048": (2048, 1, 1.0),
}


class NumpyLlama(Llama):
    def attend(self, q: Array, k: Array, v: Array, padding: Array) -> Array:
        # The benchmark's single prompt has no padding.
        stops = np.arange(k.shape[2] - q.shape[2], k.shape[2]) + 1
        return blocked_attention(q, k, v, np.zeros_like(stops), stops)


def run(settings: Settings) -> Iterator[Row]:
    names = list(filter(settings.selects, CASES))
    if not names:
        return
    if settings.backend != "numba":
        raise SystemExit("the model runs on the default back end; leave out --backend")
    folder = download()
    ours, theirs = Llama(folder), NumpyLlama(folder)
    theirs.weights = ours.weights  # so that both read the very same memory
    for name in names:
        cached, new, target = CASES[name]
        calls = _prepare({"portakern": ours, "NumPy": theirs}, cached, new)
        rounds = settings.effort.rounds
        rounds = rounds if cached else min(rounds, _PROMPT_ROUNDS)
        timings = take_turns(calls, Effort(rounds, _TURN_SECONDS))
        timing, peer = timings["portakern"], timings["NumPy"]
        yield {
            "name": name,
            "seconds": timing.median,
            "spread": timing.spread,
            "peers": {"NumPy": peer._asdict()},
            "fastest_peer": "NumPy",
            "speedup": peer.median / timing.median,
            "target": target,
        }


def _prepare(
    models: dict[str, Llama], cached: int, new: int
) -> dict[str, Callable[[], Array]]:
    """Fill a cache, and return each model's next step, checked against the other's."""
    first = models["portakern"]
    rng = np.random.default_rng(0)
    tokens = rng.integers(first.config["vocab_size"], size=(1, cached + new))
    cache = first.new_cache(np.zeros(1, int), cached + new)
    if cached:
        first.forward(tokens[:, :cached], cache)
    calls: dict[str, Callable[[], Array]] = {
        name: partial(_step, model, tokens[:, cached:], cache)
        for name, model in models.items()
    }
    error = np.abs(calls["portakern"]() - calls["NumPy"]()).max()
    if not error <= _LOGIT_TOLERANCE:
        raise WrongResultError(f"the two models' logits differ by {error:.2g}")
    return calls


def _step(model: Llama, tokens: Array, cache: Cache) -> Array:
    # The copy shares the arrays but not the length, so each step starts alike.
    return model.logits(model.forward(tokens, copy.copy(cache))[:, -1])
