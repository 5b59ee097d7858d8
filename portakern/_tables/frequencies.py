"""RoPE's frequencies, and the ways in which models stretch them for long contexts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portakern._tables.config import RopeConfig

Floats: TypeAlias = NDArray[np.float64]

# Families whose M-RoPE order is set in their code, and may be missing from a config.
_INTERLEAVED = "qwen3_vl", "qwen3_5", "qwen3_omni", "qwen4", "cosmos3_edge", "hy_v4_vl"
_OWN_ORDER = "ernie4_5_vl", "hunyuan_vl"


class Scaled(NamedTuple):
    frequencies: Floats
    gain: float = 1.0  # the "attention factor", which multiplies both tables


def ladder(base: float, dim: int) -> Floats:
    """Return each pair's angle per position, from 1 down towards ``1 / base``."""
    return base ** -(np.arange(0, dim, 2, dtype=np.float64) / dim)


def scaled_ladder(config: RopeConfig, length: float) -> Scaled:
    """Return a model's frequencies for a sequence of this length."""
    if not isinstance(config.type, str) or config.type not in _TYPES:
        raise ValueError(
            f"config's RoPE type must be one of {list(_TYPES)}, got {config.type!r}"
        )
    if "factor" in config and "rope_type" not in config:
        raise ValueError(
            f"config must give rope_type beside factor, as one of {list(_TYPES)}"
        )
    # Each of these changes the tables in some model, so ignoring it would be wrong.
    for name in ("alpha", "short_mscale", "long_mscale"):
        if name in config:
            raise ValueError(
                f"config's RoPE parameter {name} belongs to a model's own scaling, "
                "which is not supported; build that model's tables yourself"
            )
    return _TYPES[config.type](config, length)


def position_axes(config: RopeConfig, columns: int) -> NDArray[np.int_] | None:
    """For M-RoPE, say whether each frequency follows time, height or width."""
    if "mrope_section" not in config and config.type != "mrope":
        return None
    if config.model_type.startswith(_OWN_ORDER):
        raise ValueError(
            f"config's model_type {config.model_type!r} orders M-RoPE's axes in its "
            "own way, which is not supported; build that model's tables yourself"
        )
    sizes = config.numbers("mrope_section", 3)
    if sum(sizes) != columns or not all(size.is_integer() for size in sizes):
        raise ValueError(
            f"config's mrope_section must be whole numbers that add up to "
            f"rotary_dim / 2 = {columns}, got {sizes}"
        )
    section = np.array(sizes, int)
    if not config.flag("mrope_interleaved", config.model_type.startswith(_INTERLEAVED)):
        return np.repeat(np.arange(3), section)
    turns, axes = np.divmod(np.arange(columns), 3)
    return np.where(turns < section[axes], axes, 0)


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
    return Scaled(_unscaled(config))


def _linear(config: RopeConfig, length: float) -> Scaled:
    return Scaled(_unscaled(config) / config.positive("factor"))


def _dynamic(config: RopeConfig, length: float) -> Scaled:
    dim, overrun = config.rotary_dim, max(length / config.max_length - 1, 0)
    growth = 1 + config.positive("factor") * overrun
    # A single pair has the frequency 1, whatever the base.
    return Scaled(ladder(config.theta * growth ** (dim / max(dim - 2, 1)), dim))


def _yarn(config: RopeConfig, length: float) -> Scaled:
    dim, factor = config.rotary_dim, _stretch(config)
    if config.theta == 1:
        raise ValueError("config's rope_theta must not be 1 for the RoPE type 'yarn'")

    def pair_that_turns(name: str, default: float) -> float:
        """Find the pair that turns so many times over the original context."""
        turns = config.number(name, default) or default
        slowness = config.original_length / (2 * math.pi * turns)
        return dim / 2 * math.log(slowness, config.theta)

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
