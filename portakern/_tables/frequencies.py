"""RoPE's frequencies, and the ways in which models stretch them for long contexts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portakern._tables.config import RopeConfig
from portakern._tables.loading import brief

Floats: TypeAlias = NDArray[np.float64]


class Scaled(NamedTuple):
    frequencies: Floats
    gain: float = 1.0  # the "attention factor", which multiplies both tables


def ladder(base: float, dim: int) -> Floats:
    """Return each pair's angle per position, from 1 down towards ``1 / base``."""
    return base ** -(np.arange(0, dim, 2, dtype=np.float64) / dim)


def scaled_ladder(config: RopeConfig, length: float) -> Scaled:
    """Return a model's frequencies for a sequence of this length."""
    own_types = _OWN_TYPES if config.type in config.model.types.values() else {}
    scale = (_TYPES | own_types).get(config.type)
    if scale is None:
        raise ValueError(
            f"config's RoPE type must be one of {list(_TYPES)}, "
            f"got {brief(config.type)}"
        )
    if "factor" in config and "rope_type" not in config:
        raise ValueError(
            f"config must give rope_type beside factor, as one of {list(_TYPES)}"
        )
    if "alpha" in config and scale is not _ntk_alpha:
        raise ValueError(
            "config's RoPE parameter alpha is HunYuan's, and is not supported for "
            "other models or types; build that model's tables yourself"
        )
    try:
        with np.errstate(over="raise", divide="raise", invalid="raise"):
            frequencies, gain = scale(config, length)
    except ArithmeticError:
        raise ValueError(
            f"config's values are too extreme for the RoPE type {config.type!r}"
        ) from None
    # PhiMoE and Phi-3-small give the attention factor for each side of the old length.
    if scale is not _default and ("short_mscale" in config or "long_mscale" in config):
        is_long = length > config.original_length
        gain = config.positive("long_mscale" if is_long else "short_mscale", gain)
    return Scaled(frequencies, gain)


def _unscaled(config: RopeConfig) -> Floats:
    return ladder(config.theta, config.rotary_dim)


def _slowed(config: RopeConfig, share: NDArray[Any], factor: float) -> Floats:
    """Divide this share of each frequency by `factor`, and keep the rest."""
    slowed: Floats = share.clip(0, 1)
    return _unscaled(config) * (1 - slowed + slowed / factor)


def _stretch(config: RopeConfig) -> float:
    if "factor" in config:
        return config.positive("factor")
    return config.max_length / config.original_length


def _default(config: RopeConfig, length: float) -> Scaled:
    return Scaled(_unscaled(config) * config.positive("position_scale", 1))


def _linear(config: RopeConfig, length: float) -> Scaled:
    return Scaled(_unscaled(config) / config.positive("factor"))


def _grown(config: RopeConfig, growth: float) -> Scaled:
    """Raise theta until the slowest frequency is divided by `growth`."""
    dim = config.rotary_dim
    # A single pair has the frequency 1, whatever the base.
    theta = np.float64(config.theta) * growth ** (dim / max(dim - 2, 1))
    return Scaled(ladder(theta, dim))


def _dynamic(config: RopeConfig, length: float) -> Scaled:
    overrun = max(length / config.max_length - 1, 0)
    return _grown(config, 1 + config.positive("factor") * overrun)


def _ntk_alpha(config: RopeConfig, length: float) -> Scaled:
    """HunYuan's: a fixed growth, if the config gives one."""
    if config.number("alpha", 0):
        return _grown(config, config.number("alpha"))
    return _dynamic(config, length)


def _stepped_ntk(config: RopeConfig, length: float) -> Scaled:
    """Qwen 1's: a growth of 1, 3, 7 and so on, as the length doubles."""
    if not config.flag("stepped", True):
        return _default(config, length)
    doublings = math.ceil(math.log2(max(length / config.max_length, 1)))
    return _grown(config, 2.0 ** (doublings + 1) - 1)


def _yarn(config: RopeConfig, length: float) -> Scaled:
    dim, factor = config.rotary_dim, _stretch(config)
    if config.theta == 1:
        raise ValueError("config's rope_theta must not be 1 for the RoPE type 'yarn'")

    def pair_that_turns(name: str, default: float) -> float:
        """Find the pair that turns so many times over the original context."""
        turns = config.number(name, default) or default
        slowness = config.original_length / (2 * math.pi * turns)
        return float(dim / 2 * np.log(slowness) / np.log(config.theta))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if config.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    share = (np.arange(dim / 2, dtype=np.float64) - first) / (last - first or 0.001)

    def gain_for(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    above, below = config.number("mscale", 0), config.number("mscale_all_dim", 0)
    gain = gain_for(above) / gain_for(below) if above and below else gain_for(1)
    frequencies = _slowed(config, share, factor)
    return Scaled(frequencies, config.positive("attention_factor", gain))


def _longrope(config: RopeConfig, length: float) -> Scaled:
    frequencies, original = _unscaled(config), config.original_length
    name = "long_factor" if length > original else "short_factor"
    divisors = np.array(config.numbers(name, len(frequencies)))
    if "long_factor" in config:  # A bad one should not wait for the first long input.
        config.numbers("long_factor", len(frequencies))
    if not divisors.all():
        raise ValueError(f"config's {name} must be positive, got a 0 in it")
    gain = math.sqrt(1 + math.log(max(_stretch(config), 1), max(original, 2)))
    return Scaled(frequencies / divisors, config.positive("attention_factor", gain))


def _llama3(config: RopeConfig, length: float) -> Scaled:
    low, high = config.positive("low_freq_factor"), config.positive("high_freq_factor")
    if high < low:
        raise ValueError(
            f"config's high_freq_factor must be at least low_freq_factor, {low}, "
            f"got {high}"
        )
    turns = config.original_length * _unscaled(config) / (2 * math.pi)
    # Llama 4 gives equal factors, which make the ramp a step.
    share = (high - turns) / (high - low) if high > low else np.where(turns < low, 1, 0)
    return Scaled(_slowed(config, share, config.positive("factor")))


def _proportional(config: RopeConfig, length: float) -> Scaled:
    frequencies = ladder(config.theta, config.head_dim)
    frequencies[config.rotary_dim // 2 :] = 0
    return Scaled(frequencies / config.positive("factor", 1.0))


_TYPES: dict[str, Callable[[RopeConfig, float], Scaled]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
    "mrope": _default,
}
_OWN_TYPES = {"ntk_alpha": _ntk_alpha, "stepped_ntk": _stepped_ntk}
