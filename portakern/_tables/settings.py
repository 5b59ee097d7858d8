"""Find one type of layer's RoPE settings, in what a config says and what it implies."""

from collections.abc import Mapping
from typing import Any

from portakern._tables.loading import Values, brief, section
from portakern._tables.model import (
    FULL,
    HEAD,
    HEADS,
    LATENT_HEAD,
    LENGTH,
    ORIGINAL_LENGTH,
    SHARE,
    SLIDING,
    THETA,
    WIDTH,
    Layer,
    Model,
    keyed,
)

MAX_LAYER_TYPES = 64

# What is read from the top level of any config. Of two spellings, the later wins.
SPELLINGS = {"rotary_emb_base": THETA, "rotary_pct": SHARE} | {
    name: name
    for name in (THETA, SHARE, LATENT_HEAD, HEAD, WIDTH, HEADS, LENGTH, "rotary_dim")
}


class Settings:
    """A text model's config, with what its model type adds to it."""

    def __init__(self, top: Values, model: Model) -> None:
        unread = model.ignores + model.drops
        self.top = {key: top[key] for key in top if key not in unread}
        self.model = model
        self.shared, self.by_type = _parameters(self.top)
        self.layers = dict(model.layers) or self._spelt_layers()
        # Where nothing says which layers a shared scaling is for, it is for full ones.
        self.guesses_scaled = bool(self.layers or self.by_type) and not any(
            layer.scaled for layer in self.layers.values()
        )

    def of(self, layer_type: str | None) -> Values:
        """Return a layer type's settings, flat and under their standard names."""
        names = list(self.by_type or self.layers or dict.fromkeys(self._layer_types()))
        if len(names) > MAX_LAYER_TYPES:
            raise ValueError(
                f"config must have at most {MAX_LAYER_TYPES} layer types, "
                f"got {len(names)}"
            )
        if layer_type in names or not names:
            return self._flatten(layer_type)
        # Layer types that are only implied need no choice, as long as they agree.
        if not self.by_type and (layer_type is None or len(self.layers) != 1):
            used = [name for name in names if name in self._layer_types()] or names
            first, *others = map(self._flatten, used)
            if all(other == first for other in others):
                return first
        raise ValueError(
            f"layer_type must be one of {brief(sorted(names))}, because config has "
            f"RoPE parameters for each, got {brief(layer_type)}"
        )

    def _flatten(self, name: str | None) -> Values:
        """Lay each source of settings over the weaker ones."""
        model, overrides = self.model, self._overrides(name)
        top = self.top | overrides
        shared, by_type = _parameters(top)
        layer = self.layers.get(name or "", Layer(scaled=not self.layers))
        scaled = name == FULL if self.guesses_scaled else layer.scaled
        # A theta or share among shared parameters is as good as one at the top.
        common = {key: shared.pop(key) for key in (THETA, SHARE) if key in shared}

        values = model.defaults | _spelt(top, model) | common
        if not (shared or common or by_type):
            values |= model.preset
        values |= _own(layer, top | common) | _spelt(overrides, model)
        values |= by_type.get(name or "", layer.preset)
        if scaled:
            kind = str(shared.get("rope_type"))
            values |= layer.scaled_defaults.get(kind, {}) | shared
            if by_type:
                values |= common
        if (original := (model.others | top).get(ORIGINAL_LENGTH)) is not None:
            values[ORIGINAL_LENGTH] = original
        if "layer_rope_theta" in top:  # Granite
            values[THETA] = top["layer_rope_theta"]
        for key in (THETA, SHARE):
            if isinstance(values.get(key), list | tuple):
                values[key] = self._of_layers(key, values[key], name)
        if "factor" not in values:
            values.setdefault("rope_type", "default")
        return {key: value for key, value in values.items() if value is not None}

    def _spelt_layers(self) -> dict[str, Layer]:
        """Find layer types in keys that mean the same in any model."""
        top = self.top
        if "rope_local_base_freq" in top:  # Gemma 3, which scales only full attention
            return {
                FULL: Layer(scaled=True),
                SLIDING: keyed("rope_local_base_freq", None),
            }
        if "rope_scaling_layers" in top:  # Molmo 2
            return self._layers_by_scaling()
        if "global_head_dim" in top:  # Gemma 4
            wide = Layer({HEAD: ("global_head_dim", None)}, scaled=True)
            return {FULL: wide, SLIDING: Layer(scaled=not self.by_type)}
        keys = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}  # ModernBERT
        return {
            name: keyed(key, None, scaled=True)
            for name, key in keys.items()
            if key in top
        }

    def _layers_by_scaling(self) -> dict[str, Layer]:
        chosen = self.top["rope_scaling_layers"]
        if not isinstance(chosen, list | tuple):
            raise ValueError(
                f"config's rope_scaling_layers must be a list, got {brief(chosen)}"
            )
        if len(chosen) == self.top.get("num_hidden_layers"):
            return {"scaled": Layer(scaled=True), "unscaled": Layer(scaled=True)}
        return {"scaled": Layer(scaled=True), "unscaled": Layer()}

    def _layer_types(self) -> list[str]:
        names = self.top.get("layer_types", [])
        if isinstance(names, list | tuple) and all(isinstance(x, str) for x in names):
            return list(names)
        if self.top.keys() & {"per_layer_config", "layer_rope_theta"}:
            raise ValueError(
                f"config's layer_types must be a list of names, got {brief(names)}"
            )
        return []

    def _overrides(self, name: str | None) -> Values:
        """Return the top-level values that differ in this type of layer."""
        by_index = section(self.top, "per_layer_config")
        own = {str(i) for i, other in enumerate(self._layer_types()) if other == name}
        for index in by_index:
            if (index.lstrip("0") or "0") in own:
                return section(by_index, index)
        return {}

    def _of_layers(self, key: str, by_layer: Any, name: str | None) -> Any:
        """Pick from a list with a value for each layer, where 0 means no RoPE."""
        pairs = zip(by_layer, self._layer_types(), strict=False)
        own = [value for value, other in pairs if other == name and value != 0]
        own = own or [value for value in by_layer if value != 0]
        if not own or any(value != own[0] for value in own):
            raise ValueError(
                f"config's {key} must be the same in all layers of one of its "
                f"layer_types, got {brief(by_layer)}"
            )
        return own[0]


def _spelt(top: Values, model: Model) -> Values:
    values = {name: top[key] for key, name in SPELLINGS.items() if key in top}
    for name, path in model.names.items():
        outer, _, key = path.rpartition(".")
        part = section(top, outer) if outer else top
        if key in part:
            values[name] = part[key]
    return values


def _own(layer: Layer, top: Values) -> Values:
    values = {}
    for name, (key, default) in layer.own.items():
        # A saved per_layer_config has every size that differs between layers.
        saved = name in (HEAD, LATENT_HEAD) and "per_layer_config" in top
        if (value := top.get(key, None if saved else default)) is not None:
            values[name] = value
    return values


def _parameters(top: Values) -> tuple[Values, dict[str, Values]]:
    """Return the RoPE parameters that name no type of layer, and those that do."""
    shared: Values = {}
    by_type: dict[str, Values] = {}
    # As in transformers, rope_scaling wins: people add it by hand to saved configs.
    for key in ("rope_parameters", "rope_scaling"):
        part = _typed_section(top, key)
        nested = [name for name, value in part.items() if isinstance(value, Mapping)]
        by_type |= {name: _typed_section(part, name) for name in nested}
        shared |= {} if nested else part
    return shared, by_type


def _typed_section(values: Values, name: str) -> Values:
    part = section(values, name)
    if "type" in part:
        part.setdefault("rope_type", part.pop("type"))
    return part
