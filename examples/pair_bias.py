"""Learn a pair bias in NumPy, and plot the attention that it leads to.

Each sample is a random RNA that folds into the same cloverleaf, so some of its bases
complement others. One attention head must guess every base from all the rest. It is
never told the fold, but its bias finds the four stems.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

import portakern as pk

Array: TypeAlias = NDArray[Any]

FOLD = "(((((((..((((........)))).(((((.......))))).....(((((.......))))))))))))...."
BATCH, LENGTH, BASES = 32, len(FOLD), 4
STEPS, DROPOUT = 100, 0.1
LEARNING_RATES = {"bias": 2000.0, "values": 20.0}
OTHERS = ~np.eye(LENGTH, dtype=bool)
# A query may not know its own base, so here the scores are the bias alone.
Q = K = np.zeros((BATCH, 1, LENGTH, 1), np.float32)


def base_pairs() -> Array:
    """Match the fold's brackets, and return the two ends of each pair."""
    opened, pairs = [], []
    for place, mark in enumerate(FOLD):
        if mark == "(":
            opened.append(place)
        elif mark == ")":
            pairs.append((opened.pop(), place))
    return np.transpose(pairs)


def sample(rng: np.random.Generator) -> Array:
    bases, (left, right) = rng.integers(BASES, size=(BATCH, 1, LENGTH)), base_pairs()
    bases[..., right] = 3 - bases[..., left]  # Of A, C, G and U, the complement.
    return bases


def loss_and_gradients(
    weights: dict[str, Array], bases: Array, seed: int
) -> tuple[float, dict[str, Array]]:
    """Return the cross-entropy of a batch, and its gradient for each weight."""
    v = weights["values"][bases]
    # Both passes take the same options, and the same seed drops the same weights.
    options: dict[str, Any] = {"mask": OTHERS, "bias": weights["bias"]}
    options |= {"dropout": DROPOUT, "seed": seed}
    logits, lse = pk.attention(Q, K, v, **options, return_lse=True)

    odds = np.exp(logits - logits.max(-1, keepdims=True))
    predicted = odds / odds.sum(-1, keepdims=True)
    wanted = bases[..., None] == np.arange(BASES)
    dlogits = (predicted - wanted) / bases.size
    _, _, dv, dbias = pk.attention_backward(
        dlogits, Q, K, v, logits, lse, **options, return_dbias=True
    )
    dvalues = np.zeros_like(weights["values"])
    np.add.at(dvalues, bases, dv)
    return float(-np.log(predicted[wanted]).mean()), {"bias": dbias, "values": dvalues}


def train() -> tuple[Array, Array]:
    """Run plain gradient descent, and return the attention before and after."""
    rng = np.random.default_rng(0)
    shapes = {"bias": (LENGTH, LENGTH), "values": (BASES, BASES)}
    weights = {n: 0.5 * rng.standard_normal(s, np.float32) for n, s in shapes.items()}

    def attention() -> Any:
        return pk.attention_weights(Q[0, 0], K[0, 0], mask=OTHERS, bias=weights["bias"])

    before = attention()
    for step in range(STEPS + 1):
        loss, gradients = loss_and_gradients(weights, sample(rng), seed=step)
        for name, gradient in gradients.items():
            weights[name] -= LEARNING_RATES[name] * gradient
        if step % 20 == 0:
            print(f"step {step:3}: loss {loss:.3f}")
    return before, attention()


def plot(before: Array, after: Array) -> Figure:
    figure = Figure((7.6, 3.5), layout="compressed")
    panels = figure.subplots(1, 2, sharey=True)
    shown = {"Before training": before, f"After {STEPS} steps": after}
    for axes, (title, weights) in zip(panels, shown.items(), strict=True):
        image = axes.imshow(weights, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
        axes.set(title=title, xlabel="key")
    panels[0].set_ylabel("query")
    figure.colorbar(image, ax=panels, label="attention weight")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default="pair_bias.png")
    path = parser.parse_args(argv).figure
    plot(*train()).savefig(path)
    print(f"saved {path}")


if __name__ == "__main__":
    main()
