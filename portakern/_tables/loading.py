"""Read a config into plain mappings, within limits."""

import json
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 32
_TOO_DEEP = f"config must be nested at most {MAX_DEPTH} deep"


@runtime_checkable
class HasToDict(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


Config: TypeAlias = Mapping[str, Any] | HasToDict | str | os.PathLike[str]
Values: TypeAlias = dict[str, Any]


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxlist, self.maxstring = 1, 8, 48

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an int of thousands of digits.
        return repr(x) if x.bit_length() < 128 else f"an int of {x.bit_length()} bits"


brief = _Brief().repr


def path_of(config: object) -> Path | None:
    if not isinstance(config, str | os.PathLike):
        return None
    path = Path(config)
    return path / "config.json" if path.is_dir() else path


def load(config: object) -> Values:
    """Return a config's top level. A null is the same as no value."""
    try:
        if path := path_of(config):
            config = _read_json(path)
        elif isinstance(config, HasToDict):
            config = _as_dict(config)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(config, Mapping):
        raise TypeError(
            "config must be a mapping, an object with to_dict() or a path to "
            f"config.json, got {type(config).__name__}"
        )
    _check_depth(config)
    return _without_nulls(config)


def section(values: Mapping[str, Any], name: str) -> Values:
    part = values.get(name, {})
    if isinstance(part, HasToDict):
        part = _as_dict(part)
    if not isinstance(part, Mapping):
        raise ValueError(f"config's {name:.48} must be a mapping, got {brief(part)}")
    return _without_nulls(part)


def _as_dict(config: HasToDict) -> Mapping[str, Any]:
    """Add the standard names that a transformers config has for its own ones."""
    values = config.to_dict()
    aliases = getattr(config, "attribute_map", {}).items()
    return {**{name: values.get(own) for name, own in aliases}, **values}


def _read_json(path: Path) -> Values:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"config must be a file of at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        # Given bytes, json detects UTF-8, -16 and -32, with or without their marks.
        values = json.loads(content)
    except UnicodeDecodeError as error:
        raise ValueError(f"config must be saved as UTF-8: {error}") from error
    except ValueError as error:
        raise ValueError(f"config is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        kind = type(values).__name__
        raise ValueError(f"config must hold a JSON object, got a {kind}")
    return values


def _check_depth(config: Mapping[str, Any]) -> None:
    level: list[Any] = [config]
    for _ in range(MAX_DEPTH):
        # By identity, so that a part that is shared or holds itself is seen once.
        inside = {
            id(item): item
            for part in level
            for item in (part.values() if isinstance(part, Mapping) else part)
            if isinstance(item, Mapping | list | tuple)
        }
        level = list(inside.values())
    if level:
        raise ValueError(_TOO_DEEP)


def _without_nulls(values: Mapping[str, Any]) -> Values:
    # A null head_dim is kept: it asks for the quotient, and not for a model's default.
    return {str(k): v for k, v in values.items() if v is not None or k == "head_dim"}
