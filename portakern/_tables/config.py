"""The checked values of one layer type's RoPE settings."""

from numbers import Real
from sys import float_info
from typing import Any

from portakern._tables.doubts import doubts_about
from portakern._tables.loading import Config, brief, load
from portakern._tables.model import ORIGINAL_LENGTH, SHARE
from portakern._tables.settings import Settings
from portakern._tables.text_model import find_text_model, parts_of

MAX_DIM = 2**16


class RopeConfig:
    def __init__(self, config: Config, layer_type: str | None) -> None:
        if not isinstance(layer_type, str | None):
            raise TypeError(
                f"layer_type must be a str or None, got {brief(layer_type)}"
            )
        text = find_text_model(load(config))
        settings = Settings(text.top, text.model)
        self.top, self.model, self.model_type = text.top, text.model, text.model_type
        self.values = settings.of(layer_type)
        self.doubts = list(doubts_about(text, settings, self.values))
        self.type = self.values.get("rope_type", "default")
        if not isinstance(self.type, str):
            raise ValueError(
                f"config's rope_type must be a string, got {brief(self.type)}"
            )
        self.type = self.model.types.get(self.type, self.type)
        if self.type in ("su", "yarn") and "long_factor" in self:
            self.type = "longrope"  # Phi-3's first configs used those names.
        if text.known and self._share_is_unread():
            self.doubts.append(
                f"config has {SHARE} {self.values.pop(SHARE)}, which model_type "
                f"{brief(self.model_type)} does not read; the tables ignore it"
            )
        if text.known and self._width_is_unread():
            self.doubts.append(
                f"config has rotary_dim {self.rotary_dim}, which model_type "
                f"{brief(self.model_type)} does not read; the tables follow it"
            )
        # ChatGLM2 divides positions by the ratio that later ones multiply theta by.
        origin = str(self.top.get("_name_or_path")).lower()
        if "theta_ratio" in self and "chatglm2" in origin:
            self.type, self.values["factor"] = "linear", self.values.pop("theta_ratio")

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def number(self, name: str, default: float | None = None) -> float:
        """Read a number that is not negative."""
        return _number(self._key(name), self._get(name, default))

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.number(name, default)
        if value == 0:
            raise ValueError(f"config's {self._key(name)} must be positive, got 0")
        return value

    def count(self, name: str) -> int:
        value = self.positive(name)
        if not value.is_integer():
            raise ValueError(
                f"config's {self._key(name)} must be a whole number, got {value}"
            )
        return int(value)

    def numbers(self, name: str, length: int, default: object = None) -> list[float]:
        values = self._get(name, default)
        if not isinstance(values, list | tuple) or len(values) != length:
            is_list = isinstance(values, list | tuple)
            found = f"a list of {len(values)}" if is_list else brief(values)
            raise ValueError(
                f"config's {name} must be a list of {length} numbers, got {found}"
            )
        return [_number(f"{name}[{i}]", value) for i, value in enumerate(values)]

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            raise ValueError(
                f"config's {self._key(name)} must be true or false, got {brief(value)}"
            )
        return bool(value)

    @property
    def theta(self) -> float:
        return self.positive("rope_theta", 10000.0) * self.positive("theta_ratio", 1)

    @property
    def head_dim(self) -> int:
        for name in ("qk_rope_head_dim", "head_dim"):
            if name in self:
                return _size(self._key(name), self.count(name))
        if "hidden_size" in self and "num_attention_heads" in self:
            width = self.model.widening * self.count("hidden_size")
            heads = self.count("num_attention_heads")
            return _size("hidden_size / num_attention_heads", width // heads)
        hint = ""
        if parts := parts_of(self.top):
            hint = f"; pass one of its parts, {brief(parts)}"
        elif self.model_type:
            hint = f"; no default is known for model_type {brief(self.model_type)}"
        raise ValueError(
            "config must give the head size as qk_rope_head_dim, as head_dim, or as "
            "hidden_size and num_attention_heads, but has none of them" + hint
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
            return _size("rotary_dim", self.count("rotary_dim"))
        return int(self.head_dim * self.rotated_share)

    @property
    def max_length(self) -> int:
        return self.count("max_position_embeddings")

    @property
    def original_length(self) -> int:
        """The context length before it was stretched."""
        if ORIGINAL_LENGTH in self:
            return self.count(ORIGINAL_LENGTH)
        return self.max_length

    def _share_is_unread(self) -> bool:
        """Most models read the share only to scale, and otherwise turn whole heads."""
        if self.model.share or self.model.latent or self.type != "default":
            return False
        return self.rotated_share != 1

    def _width_is_unread(self) -> bool:
        model = self.model
        if model.share or "rotary_dim" in model.others or "rotary_dim" not in self:
            return False
        return SHARE not in self and self.rotary_dim != self.head_dim

    def _key(self, name: str) -> str:
        """Spell a setting as the file does."""
        own = self.model.names.get(name, name)
        return own if own.partition(".")[0] in self.top else name

    def _get(self, name: str, default: object) -> Any:
        value = self.values.get(name, default)
        if value is None:
            raise ValueError(
                f"config must give {name} for the RoPE type {brief(self.type)}, "
                f"but has only {brief(sorted(self.values))}"
            )
        return value


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"config's {name} must be a number, got {brief(value)}")
    # A huge int overflows a float, and NumPy's float32 warns beside a huge float.
    if not 0 <= (value if isinstance(value, int) else float(value)) <= float_info.max:
        raise ValueError(
            f"config's {name} must be finite and 0 or more, got {brief(value)}"
        )
    return float(value)


def _size(name: str, size: int) -> int:
    if not 1 <= size <= MAX_DIM:
        raise ValueError(f"config's {name} must be from 1 to {MAX_DIM}, got {size:g}")
    return size
