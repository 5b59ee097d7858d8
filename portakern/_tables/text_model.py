"""Find the text model in a config, and the row of its ``model_type``."""

from collections.abc import Mapping
from typing import NamedTuple

from portakern._tables.loading import MAX_DEPTH, HasToDict, Values, brief, section
from portakern._tables.model import HEAD, HEADS, LATENT_HEAD, Model
from portakern._tables.model_types import MODELS

# Where else a text model is kept. These count only if the level above has no heads.
_OTHER_PLACES = "thinker_config", "vlm_config", "llm_config", "language_config"


class TextModel(NamedTuple):
    top: Values
    model_type: str
    model: Model
    known: bool
    around: Values  # the levels above it


def find_text_model(top: Values) -> TextModel:
    name, around = _model_type(top), Values()
    for _ in range(MAX_DEPTH):
        place = _place(top)
        if place is None:
            break
        # Some wrappers have a second RoPE of their own, for audio or for pointing.
        around |= {} if name in ("molmo3", "musicflamingo") else top
        top = section(top, place)
        name = _inner_type(name, _model_type(top), place)
    model = _row(name)
    if model and model.refusal:
        raise ValueError(
            f"config has no tables here: model_type {name!r} {model.refusal}"
        )
    return TextModel(top, name, model or _like_a_relative(name), bool(model), around)


def parts_of(top: Values) -> list[str]:
    """Name the sections that are configs of models with RoPE."""
    return [
        key
        for key, part in top.items()
        if isinstance(part, Mapping) and _row(str(part.get("model_type")))
    ]


def _model_type(top: Values) -> str:
    name = top.get("model_type", "")
    if not isinstance(name, str):
        raise ValueError(f"config's model_type must be a string, got {brief(name)}")
    return name


def _row(name: str) -> Model | None:
    return MODELS.get(name) or MODELS.get(f"{name}_text")


def _place(top: Values) -> str | None:
    if "text_config" in top and (section(top, "text_config") or not has_heads(top)):
        return "text_config"
    places = (x for x in _OTHER_PLACES if isinstance(top.get(x), Mapping | HasToDict))
    return None if has_heads(top) else next(places, None)


def has_heads(top: Values) -> bool:
    return any(top.get(key) is not None for key in (HEAD, HEADS, LATENT_HEAD))


def _inner_type(outer: str, inner: str, place: str) -> str:
    if place == "thinker_config":
        return inner or f"{outer}_thinker"
    wrapper = _row(outer)
    if wrapper is None or place != "text_config":
        return inner or (outer and f"{outer}.{place}")
    if wrapper.fills_text and (not inner or inner.startswith(("llama", outer))):
        return outer
    # A text model that belongs to its wrapper is loaded whatever its file calls it.
    if outer not in MODELS and not _row(inner):
        return outer
    return inner or wrapper.text or outer


def _like_a_relative(name: str) -> Model:
    """For an unknown type, keep only the M-RoPE order of the type that it extends."""
    stems = [known.removesuffix("_text") for known in MODELS if MODELS[known].order]
    relative = _row(max(filter(name.startswith, stems), key=len, default=""))
    return Model(order=relative.order) if relative else Model()
