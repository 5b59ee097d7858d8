"""Find RoPE's settings in a Hugging Face config, however it spells them."""

import json
import os
import sys
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable


@runtime_checkable
class HasToDict(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


Config: TypeAlias = Mapping[str, Any] | HasToDict | str | os.PathLike[str]
Values: TypeAlias = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL_LENGTH = "original_max_position_embeddings"

# What RoPE reads from the top level of a config, under each of its spellings.
_SPELLINGS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "qk_rope_head_dim": ("qk_rope_head_dim",),
    "head_dim": ("head_dim",),
    "hidden_size": ("hidden_size",),
    "num_attention_heads": ("num_attention_heads",),
    "max_position_embeddings": ("max_position_embeddings",),
}


class RopeConfig:
    """One layer type's settings, flattened. A null is the same as no value."""

    def __init__(self, config: Config, layer_type: str | None) -> None:
        if not isinstance(layer_type, str | None):
            raise TypeError(f"layer_type must be a str or None, got {layer_type!r}")
        top = _load(config)
        top = _section(top, "text_config") or top
        self.model_type = str(top.get("model_type", ""))
        top |= _layer_overrides(top, layer_type)
        self.values: Values = {
            name: top[spelling]
            for name, spellings in _SPELLINGS.items()
            for spelling in reversed(spellings)
            if spelling in top
        }
        self.values |= _parameters(top, layer_type)
        if _ORIGINAL_LENGTH in top:
            self.values[_ORIGINAL_LENGTH] = top[_ORIGINAL_LENGTH]
        if "rotary_dim" in top and "rope_parameters" not in top:
            self.values["rotary_dim"] = top["rotary_dim"]  # GPT-J, MiniMax-M2
        self.type = self.values.get("rope_type", "default")
        if self.type in ("su", "yarn") and "long_factor" in self:
            self.type = "longrope"  # Phi-3's first configs used those names.

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def number(self, name: str, default: float | None = None) -> float:
        """Read a number that is not negative."""
        return _number(name, self._get(name, default))

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.number(name, default)
        if value == 0:
            raise ValueError(f"config's {name} must be positive, got 0")
        return value

    def count(self, name: str) -> int:
        value = self.positive(name)
        if not value.is_integer():
            raise ValueError(f"config's {name} must be a whole number, got {value}")
        return int(value)

    def numbers(self, name: str, length: int) -> list[float]:
        values = self._get(name, None)
        if not isinstance(values, list | tuple) or len(values) != length:
            raise ValueError(
                f"config's {name} must be a list of {length} numbers, got {values!r}"
            )
        return [_number(f"{name}[{i}]", value) for i, value in enumerate(values)]

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            raise ValueError(f"config's {name} must be true or false, got {value!r}")
        return bool(value)

    @property
    def theta(self) -> float:
        return self.positive("rope_theta", 10000.0)

    @property
    def head_dim(self) -> int:
        if "qk_rope_head_dim" in self:
            return self.count("qk_rope_head_dim")
        if "head_dim" in self:
            return self.count("head_dim")
        if "hidden_size" in self and "num_attention_heads" in self:
            return self.count("hidden_size") // self.count("num_attention_heads")
        raise ValueError(
            "config must give the head size as qk_rope_head_dim, as head_dim, or as "
            "hidden_size and num_attention_heads, but has none of them"
        )

    @property
    def rotated_share(self) -> float:
        share = self.number("partial_rotary_factor", 1.0)
        if share > 1:
            raise ValueError(
                f"config's partial_rotary_factor must be at most 1, got {share}"
            )
        return share

    @property
    def rotary_dim(self) -> int:
        if "qk_rope_head_dim" in self:
            # That is the rotated part already. Mistral 4 also gives it as a share.
            return self.head_dim
        if "rotary_dim" in self and "partial_rotary_factor" not in self:
            return self.count("rotary_dim")
        return int(self.head_dim * self.rotated_share)

    @property
    def max_length(self) -> int:
        return self.count("max_position_embeddings")

    @property
    def original_length(self) -> int:
        """The context length before it was stretched."""
        if _ORIGINAL_LENGTH in self:
            return self.count(_ORIGINAL_LENGTH)
        return self.max_length

    def _get(self, name: str, default: object) -> Any:
        value = self.values.get(name, default)
        if value is None:
            raise ValueError(
                f"config must give {name} for the RoPE type {self.type!r}, "
                f"but has only {sorted(self.values)}"
            )
        return value


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"config's {name} must be a number, got {value!r}")
    if value < 0 or not value <= sys.float_info.max:
        raise ValueError(f"config's {name} must be finite and 0 or more, got {value}")
    return float(value)


def _load(config: object) -> Values:
    if isinstance(config, str | os.PathLike):
        config = _read_json(Path(config))
    elif isinstance(config, HasToDict):
        config = _as_dict(config)
    if not isinstance(config, Mapping):
        raise TypeError(
            "config must be a mapping, an object with to_dict() or a path to "
            f"config.json, got {type(config).__name__}"
        )
    return _without_nulls(config)


def _as_dict(config: HasToDict) -> Mapping[str, Any]:
    """Add the standard names that a transformers config has for its own ones."""
    values = config.to_dict()
    aliases = getattr(config, "attribute_map", {}).items()
    return {**{name: values.get(own) for name, own in aliases}, **values}


def _read_json(path: Path) -> Values:
    if path.is_dir():
        path /= "config.json"
    try:
        # Given bytes, json detects UTF-8, -16 and -32, with or without their marks.
        values = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise ValueError(f"config {path} must be saved as UTF-8: {error}") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"config {path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        kind = type(values).__name__
        raise ValueError(f"config {path} must hold a JSON object, got a {kind}")
    return values


def _without_nulls(values: Mapping[str, Any]) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def _section(values: Mapping[str, Any], name: str) -> Values:
    section = values.get(name, {})
    if isinstance(section, HasToDict):
        section = _as_dict(section)
    if not isinstance(section, Mapping):
        raise ValueError(f"config's {name} must be a mapping, got {section!r}")
    return _without_nulls(section)


def _rope_section(values: Values, name: str) -> Values:
    section = _section(values, name)
    if "type" in section:
        section.setdefault("rope_type", section.pop("type"))
    return section


def _by_layer_type(section: Values) -> dict[str, Values]:
    names = (name for name, value in section.items() if isinstance(value, Mapping))
    return {name: _rope_section(section, name) for name in names}


def _parameters(top: Values, layer_type: str | None) -> Values:
    """Return the RoPE parameters of one type of layer."""
    parameters = _rope_section(top, "rope_parameters")
    # As in transformers, rope_scaling wins: people add it by hand to saved configs.
    scaling = _rope_section(top, "rope_scaling")
    by_type = _by_layer_type(parameters | scaling)
    if _FULL in by_type and not _by_layer_type(scaling):
        by_type[_FULL] |= scaling
    by_type = by_type or _old_layer_types(top, parameters | scaling)
    if not by_type:
        return parameters | scaling
    if layer_type not in by_type:
        raise ValueError(
            f"layer_type must be one of {sorted(by_type)}, because config has RoPE "
            f"parameters for each, got {layer_type!r}"
        )
    return by_type[layer_type]


def _old_layer_types(top: Values, shared: Values) -> dict[str, Values]:
    if "rope_local_base_freq" in top:  # Gemma 3, which scales only full attention
        return {_FULL: shared, _SLIDING: {"rope_theta": top["rope_local_base_freq"]}}
    spellings = {_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"}  # ModernBERT
    return {
        layer_type: shared | {"rope_theta": top[name]}
        for layer_type, name in spellings.items()
        if name in top
    }


def _layer_overrides(top: Values, layer_type: str | None) -> Values:
    """Return the top-level values that differ in this type of layer, as in Gemma 4."""
    by_index = _section(top, "per_layer_config")
    layer_types = top.get("layer_types", [])
    for index in by_index:
        if str(index).isdecimal() and layer_types[int(index) :][:1] == [layer_type]:
            return _section(by_index, index)
    if layer_type == _FULL and "global_head_dim" in top:
        return {"head_dim": top["global_head_dim"]}
    return {}
