"""Say what was guessed about a config, and what in it was not understood."""

import re
from collections.abc import Iterator, Mapping

from portakern._tables.loading import Values, brief
from portakern._tables.model import HEAD, LATENT_HEAD, ORIGINAL_LENGTH, SHARE, THETA
from portakern._tables.settings import SPELLINGS, Settings
from portakern._tables.text_model import TextModel, has_heads

_LIKE_ROPE = re.compile(r"(?<![a-z])((m|xd|long)?rope|yarn|ntk|theta)|rotary", re.I)
_LIKE_A_HEAD_SIZE = {"kv_channels", "attention_head_dim", "head_size", "d_head", "d_kv"}
_LIKE_HEADS = {"n_head", "n_heads", "num_heads"}
# With these values, they say only that the model has plain RoPE.
_SWITCHES = {
    **dict.fromkeys(("rotary", "use_rope", "use_rotary_pos_emb"), True),
    **dict.fromkeys(("use_mrope", "use_dynamic_ntk"), False),
}

_TOP_KEYS = {
    *SPELLINGS,
    "rope_parameters",
    "rope_scaling",
    "layer_rope_theta",
    "rope_scaling_layers",
}
# fmt: off
_PARAMETERS = {
    *SPELLINGS.values(), ORIGINAL_LENGTH, "rope_type", "factor", "attention_factor",
    "beta_fast", "beta_slow", "truncate", "alpha", "mscale", "mscale_all_dim",
    "short_mscale", "long_mscale", "short_factor", "long_factor", "low_freq_factor",
    "high_freq_factor", "mrope_section", "mrope_interleaved",
}
# These say how tables are applied, or to which layers, and do not change them.
_NOT_ABOUT_TABLES = {
    "interleaved", "rope_interleave", "rope_interleaved", "rotary_emb_interleaved",
    "indexer_rope_interleave", "rope_traditional", "rotary_value", "no_rope_layers",
    "no_rope_layer_interval", "llama_4_scaling_beta",
}
# fmt: on


def doubts_about(text: TextModel, settings: Settings, values: Values) -> Iterator[str]:
    model, name = text.model, f"model_type {brief(text.model_type)}"
    if keys := sorted(_unread_keys(text, settings, values)):
        yield (
            f"config has {brief(keys)}, which may set RoPE but is not understood "
            f"for {name}; the tables ignore it"
        )
    if keys := sorted(_overruled_keys(text, settings, values)):
        yield f"config has {brief(keys)}, which {name} does not read; nor do the tables"
    if keys := sorted(_outer_keys(text, values)):
        yield (
            f"config has {brief(keys)} outside its text model's section; the tables "
            "ignore it, as transformers does"
        )
    if text.model_type and THETA not in values:
        yield (
            f"config gives no rope_theta, and no default is known for {name}, which "
            "may have no RoPE; the tables assume 10000"
        )
    if text.model_type and settings.guesses_scaled and _is_scaling(settings.shared):
        yield (
            f"config's rope_scaling names no layer type, and {name} implies none; "
            "the tables assume that it is for full_attention alone"
        )
    if (
        text.model_type
        and "mrope_section" in values
        and not (model.order or "mrope_interleaved" in values)
    ):
        yield (
            f"config gives no mrope_interleaved, and no default is known for {name}; "
            "the tables assume false"
        )
    if model.needs:
        key, wanted = model.needs
        if (found := (model.defaults | text.top).get(key)) != wanted:
            yield (
                f"config's {key} is {brief(found)}, but {name} uses these tables "
                f"only if it is {wanted!r}"
            )


def _is_scaling(parameters: Values) -> bool:
    return bool(parameters.get("rope_type", "default") != "default")


def _unread_keys(text: TextModel, settings: Settings, values: Values) -> set[str]:
    model, top = text.model, settings.top
    layers = settings.layers.values()
    read = _TOP_KEYS | _NOT_ABOUT_TABLES | set(model.names.values()) | set(model.others)
    read |= {key for layer in layers for key, _ in layer.own.values()}
    keys = {key for key in top if _LIKE_ROPE.search(key)}
    for outer in ("attn_config", "rotary"):
        if isinstance(part := top.get(outer), Mapping):
            paths = (f"{outer}.{key}" for key in part if part[key] is not None)
            keys = keys - {outer} | set(filter(_LIKE_ROPE.search, paths))
    if not text.known and not values.keys() & {HEAD, LATENT_HEAD}:
        keys |= top.keys() & _LIKE_A_HEAD_SIZE
    if not has_heads(top):  # Then a default must not hide sizes under other names.
        keys |= top.keys() & (_LIKE_A_HEAD_SIZE | _LIKE_HEADS)
    keys -= read | {key for key in _SWITCHES if top.get(key) is _SWITCHES[key]}
    known = (
        _PARAMETERS | _NOT_ABOUT_TABLES | {*model.names, *model.others, *model.ignores}
    )
    return keys | values.keys() - known


def _overruled_keys(text: TextModel, settings: Settings, values: Values) -> set[str]:
    """Find standard keys whose values the model replaces with others."""
    top, model = text.top, text.model
    keys = {key for key in model.drops if top.get(key) and top[key] != values.get(key)}
    if not (settings.shared or settings.by_type):
        layers = [settings.of(name) for name in settings.layers] or [values]
        keys |= {
            key
            for key in (THETA, SHARE)
            if isinstance(top.get(key), int | float)
            and top[key] not in [layer.get(key, 1) for layer in layers]
        }
    return keys


def _outer_keys(text: TextModel, values: Values) -> set[str]:
    """Find settings beside a text_config, which are not copies of those within."""
    within = values | text.top
    keys = set()
    for key in text.around.keys() & (_TOP_KEYS - {HEAD, LATENT_HEAD}):
        outer = text.around[key]
        items = outer.items() if isinstance(outer, Mapping) else [(key, outer)]
        differ = (k != "type" and v not in (None, within.get(k)) for k, v in items)
        if _LIKE_ROPE.search(key) and outer != within.get(key) and any(differ):
            keys.add(key)
    return keys
