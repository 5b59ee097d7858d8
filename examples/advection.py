"""Learn one step of advection and diffusion on a periodic grid, in NumPy.

A tracer spreads out as it drifts with a steady wind, and down the slopes of a random
terrain. One attention head, with a 7 x 7 neighbourhood, must predict the next field.
Its bias finds the wind and the spreading, and its queries and keys find the slopes.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import portakern as pk

Array: TypeAlias = NDArray[Any]
Weights: TypeAlias = dict[str, Array]

GRID, KERNEL_SIZE, BATCH, HEAD_DIM = (32, 48), 7, 2, 4
WIND, DIFFUSION, SUBSTEPS = (0.4, 1.0), 0.6, 10  # in cells and steps, down and right
STEPS, LEARNING_RATE, FORECAST_STEPS = 240, 0.1, 12
INDICES = pk.neighborhood_indices(GRID, KERNEL_SIZE, periodic=True)


def random_field(rng: np.random.Generator, smoothing: float) -> Array:
    """Draw a batch of fields of unit variance, smooth over that many cells."""
    waves = np.hypot(np.fft.fftfreq(GRID[0])[:, None], np.fft.rfftfreq(GRID[1]))
    spectrum = np.fft.rfft2(rng.standard_normal((BATCH, *GRID)))
    field = np.fft.irfft2(spectrum * np.exp(-2 * (np.pi * smoothing * waves) ** 2))
    return np.asarray(field / field.std(), np.float32)


def simulate(tracer: Array, terrain: Array) -> Array:
    """Take the true step, by finite differences."""

    def slope(x: Array, axis: int) -> Array:
        difference: Array = np.roll(x, -1, axis) - np.roll(x, 1, axis)
        return difference / 2

    flow = {axis: WIND[axis] - slope(terrain, axis) for axis in (-2, -1)}
    for _ in range(SUBSTEPS):
        around = sum(np.roll(tracer, by, axis) for by in (-1, 1) for axis in flow)
        carried = sum(speed * slope(tracer, axis) for axis, speed in flow.items())
        tracer = tracer + (DIFFUSION * (around - 4 * tracer) - carried) / SUBSTEPS
    return tracer


def initial_weights(rng: np.random.Generator) -> Weights:
    # On a periodic grid a slot is the same offset everywhere, so one row of bias does.
    shapes = {"q": (2, HEAD_DIM), "k": (2, HEAD_DIM), "bias": (KERNEL_SIZE**2,)}
    return {n: 0.1 * rng.standard_normal(s, np.float32) for n, s in shapes.items()}


def project(weights: Weights, tracer: Array, terrain: Array) -> tuple[Array, ...]:
    """Return each cell's features, and q, k and v, as (batch, 1 head, tokens, dim)."""
    v, height = (x.reshape(len(x), 1, -1, 1) for x in (tracer, terrain))
    features = np.concat([height, np.ones_like(height)], -1)
    return features, features @ weights["q"], features @ weights["k"], v


def predict(weights: Weights, tracer: Array, terrain: Array) -> Array:
    _, q, k, v = project(weights, tracer, terrain)
    out: Array = pk.sparse_attention(q, k, v, INDICES, bias=weights["bias"])
    return out.reshape(tracer.shape)


def loss_and_gradients(
    weights: Weights, tracer: Array, terrain: Array
) -> tuple[float, Weights]:
    """Return the mean squared error of one step, and its gradient for each weight."""
    (features, q, k, v), bias = project(weights, tracer, terrain), weights["bias"]
    out, lse = pk.sparse_attention(q, k, v, INDICES, bias=bias, return_lse=True)
    error = out - simulate(tracer, terrain).reshape(out.shape)

    dout = 2 * error / error.size
    dq, dk, _, dbias = pk.sparse_attention_backward(
        dout, q, k, v, INDICES, out, lse, bias=bias, return_dbias=True
    )
    dwq, dwk = ((features.mT @ x).sum((0, 1)) for x in (dq, dk))
    return float(np.mean(error**2)), {"q": dwq, "k": dwk, "bias": dbias}


def train(rng: np.random.Generator) -> tuple[Weights, list[float]]:
    """Run Adam on new fields at every step, and return the weights and the losses."""
    weights, losses = initial_weights(rng), []
    means, squares = ({n: np.zeros_like(w) for n, w in weights.items()} for _ in "ms")
    for step in range(1, STEPS + 1):
        fields = random_field(rng, 1), random_field(rng, 4)
        loss, gradients = loss_and_gradients(weights, *fields)
        losses.append(loss)
        rate = LEARNING_RATE * min(1, 4 * (1 - step / STEPS))
        for name, gradient in gradients.items():
            means[name] += 0.1 * (gradient - means[name])
            squares[name] += 0.1 * (gradient**2 - squares[name])
            weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-12)
        if step == 1 or step % 40 == 0:
            print(f"step {step:3}: loss {loss:.5f}")
    return weights, losses


def forecast(weights: Weights, rng: np.random.Generator) -> tuple[Array, ...]:
    """Return a new terrain, a stripe of tracer, where it goes, and the guess."""
    terrain = random_field(rng, 4)[:1]
    start = np.zeros_like(terrain)
    start[..., -9:-5] = 1
    truth = guess = start
    for _ in range(FORECAST_STEPS):
        truth, guess = simulate(truth, terrain), predict(weights, guess, terrain)
    return terrain[0], start[0], truth[0], guess[0]


def plot(bias: Array, losses: Sequence[float], fields: Sequence[Array]) -> Figure:
    figure = Figure((8.4, 4.6), layout="constrained")
    upper, lower = figure.subfigures(2, squeeze=False, height_ratios=(1, 1.1))[:, 0]
    (terrain, *tracers), later = fields, f"after {FORECAST_STEPS} steps"
    titles = "Tracer and terrain", f"Simulated, {later}", f"Predicted, {later}"
    for axes, title, tracer in zip(upper.subplots(1, 3), titles, tracers, strict=True):
        axes.imshow(tracer, cmap="Blues", vmin=0, vmax=tracers[1].max())
        axes.contour(terrain, 5, colors="grey", linewidths=0.5)
        axes.set(title=title, xticks=[], yticks=[])

    curve, window = lower.subplots(1, 2, width_ratios=(3, 2))
    curve.semilogy(losses)
    curve.set(title="Mean squared error", xlabel="training step")
    shares, half = np.exp(bias) / np.exp(bias).sum(), KERNEL_SIZE / 2
    square = shares.reshape(KERNEL_SIZE, KERNEL_SIZE)
    window.imshow(square, cmap="Blues", extent=(-half, half, half, -half))
    arrow: dict[str, Any] = {"width": 0.1, "color": "C1", "length_includes_head": True}
    window.arrow(-WIND[1], -WIND[0], *WIND[::-1], **arrow)
    window.set(title="The learnt window, and the wind", xticks=[], yticks=[])
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default="advection.png")
    path, rng = parser.parse_args(argv).figure, np.random.default_rng(0)
    weights, losses = train(rng)
    plot(weights["bias"], losses, forecast(weights, rng)).savefig(path)
    print(f"saved {path}")


if __name__ == "__main__":
    main()
