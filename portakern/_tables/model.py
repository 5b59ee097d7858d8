"""What a model's code can imply about RoPE, beyond what its config file says."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from portakern._tables.loading import Values

FULL, SLIDING = "full_attention", "sliding_attention"
THETA, SHARE = "rope_theta", "partial_rotary_factor"
LENGTH, ORIGINAL_LENGTH = "max_position_embeddings", "original_max_position_embeddings"
HEAD, LATENT_HEAD = "head_dim", "qk_rope_head_dim"
WIDTH, HEADS = "hidden_size", "num_attention_heads"


@dataclass(frozen=True)
class Layer:
    """One type of layer, in a model whose layers have different tables."""

    # For a setting that is this layer's own: its key in a file, and its default.
    own: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    # Whether a rope_scaling that names no layers applies to this one.
    scaled: bool = False
    # Defaults that hold when it is scaled, by RoPE type.
    scaled_defaults: Mapping[str, Values] = field(default_factory=dict)
    # Its rope_parameters, when a file has none for each layer.
    preset: Values = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    """The defaults of a model's config class, and how its code reads a config."""

    theta: float | None = None
    # A head size, or a hidden size and a number of heads.
    head: int | tuple[int, int] | None = None
    length: int | None = None
    _: KW_ONLY
    # The share of a head that turns. Without one, unscaled RoPE turns all of it.
    share: float | None = None
    # The head size is qk_rope_head_dim: the rotated part of a latent attention head.
    latent: bool = False
    # How many hidden states, side by side, attention reads.
    widening: int = 1
    # Defaults of other top-level keys.
    others: Values = field(default_factory=dict)
    # The rope_parameters of a file that has neither those nor rope_scaling.
    preset: Values = field(default_factory=dict)
    layers: Mapping[str, Layer] = field(default_factory=dict)
    # M-RoPE: how frequencies are dealt to axes, and the default mrope_section.
    order: Literal["blocks", "turns", "time last", "two axes", "own"] | None = None
    sections: tuple[int, int, int] | None = None
    # The model's own key for a setting. A dot leads into a mapping.
    names: Mapping[str, str] = field(default_factory=dict)
    # The RoPE type that the model means by one of its own names.
    types: Mapping[str, str] = field(default_factory=dict)
    # Keys that look like settings, but do not change this model's tables.
    ignores: tuple[str, ...] = ()
    # Standard keys that its code does not read, which is worth a warning.
    drops: tuple[str, ...] = ()
    # A key, and the value without which the model does not use these tables.
    needs: tuple[str, Any] | None = None
    # Why no tables can be built.
    refusal: str | None = None
    # For a model around a text model: the type of a text_config that names none.
    text: str | None = None
    # These defaults also hold for a text_config that is given, in place of its own.
    fills_text: bool = False

    @property
    def defaults(self) -> Values:
        # A share of 1 is left unsaid, so that a file's rotary_dim can count.
        share = None if self.share == 1 else self.share
        values = {THETA: self.theta, LENGTH: self.length, SHARE: share}
        if isinstance(self.head, tuple):
            values |= {WIDTH: self.head[0], HEADS: self.head[1]}
        else:
            values[LATENT_HEAD if self.latent else HEAD] = self.head
        return {k: v for k, v in values.items() if v is not None} | self.others


def keyed(key: str, theta: float | None, *, scaled: bool = False) -> Layer:
    """Describe a layer that finds its theta under this key."""
    return Layer({THETA: (key, theta)}, scaled)


def fixed(theta: float, share: float | None = None, kind: str = "default") -> Layer:
    """Describe a layer that only its own rope_parameters can change."""
    partial = {} if share is None else {SHARE: share}
    return Layer(preset={"rope_type": kind, THETA: theta} | partial)
