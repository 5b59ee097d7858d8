"""The public builders of RoPE tables. Angles are computed on the host, in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portakern._arguments.scalars import integer, is_int, number
from portakern._contract.dtypes import FLOATS, Array, dtype_name
from portakern._libraries import NUMPY, find_library, library_of
from portakern._libraries.numpy import as_numpy, numpy_dtype
from portakern._tables.config import Config, RopeConfig
from portakern._tables.frequencies import Floats, ladder, position_axes, scaled_ladder


def rope_tables(
    positions: Array | int,
    dim: int,
    *,
    base: float = 10000.0,
    dtype: Any = None,
    like: Array | None = None,
) -> tuple[Array, Array]:
    """Build the tables for `rope`: cos and sin of ``position * base**(-2i / dim)``.

    Angles are computed on the host in float64, so far positions stay accurate.
    Positions on a device are read back, and traced ones cannot be: build the
    tables once, and give the positions to `rope`.

    Parameters
    ----------
    positions : int, or array of any shape
        An int ``n`` means ``0, ..., n - 1``. An array may hold floats.
    dim : int
        How many channels are rotated. Even.
    base : float
        Also known as theta. Positive.
    dtype : dtype or str, optional
        Any float dtype. The default is float32.
    like : array, optional
        The tables take this array's library and device. By default they take
        those of `positions`, or else are NumPy arrays.

    Returns
    -------
    cos, sin : arrays, shape (*positions.shape, dim / 2)

    Examples
    --------
    >>> cos, sin = pk.rope_tables(3, dim=4, base=100.0)
    >>> sin.round(2)
    array([[0.  , 0.  ],
           [0.84, 0.1 ],
           [0.91, 0.2 ]], dtype=float32)
    """
    form = _Form(dtype, like, positions)
    frequencies = ladder(_check_base(base), _check_dim("dim", dim))
    return form.tables(_read_positions(positions)[..., None] * frequencies)


def axial_rope_tables(
    coords: Array,
    dims: Sequence[int],
    *,
    base: float = 10000.0,
    dtype: Any = None,
    like: Array | None = None,
) -> tuple[Array, Array]:
    """Build tables for tokens on a grid: `rope_tables` of each axis, side by side.

    Parameters
    ----------
    coords : array, shape (..., axes)
        Each token's place along each axis, such as frame, row and column.
    dims : sequence of int
        An even number of channels for each axis: ``(44, 42, 42)`` in Wan, and
        ``(16, 56, 56)`` in Flux.
    base, dtype, like
        As in `rope_tables`.

    Returns
    -------
    cos, sin : arrays, shape (..., sum(dims) / 2)

    Examples
    --------
    >>> grid = np.indices((2, 3, 4)).reshape(3, -1).T
    >>> cos, sin = pk.axial_rope_tables(grid, (44, 42, 42))
    >>> cos.shape
    (24, 64)
    """
    form, base = _Form(dtype, like, coords), _check_base(base)
    sizes = [_check_dim(f"dims[{i}]", dim) for i, dim in enumerate(_as_list(dims))]
    places = _read_numbers("coords", coords)
    if not sizes or places.shape[-1:] != (len(sizes),):
        raise ValueError(
            f"coords must have shape (..., axes), with one of dims for each axis, "
            f"got shape {places.shape} and dims {tuple(sizes)}"
        )
    angles = [places[..., i, None] * ladder(base, dim) for i, dim in enumerate(sizes)]
    return form.tables(np.concatenate(angles, axis=-1))


def rope_tables_from_config(
    config: Config,
    positions: Array | int,
    *,
    layer_type: str | None = None,
    dtype: Any = None,
    like: Array | None = None,
) -> tuple[Array, Array]:
    """Build the tables that a Hugging Face model uses, scaling included.

    The types ``default``, ``linear``, ``dynamic``, ``yarn``, ``longrope``,
    ``llama3`` and ``proportional`` are known. ``dynamic`` and ``longrope`` depend
    on the largest of `positions`, so build their tables for the length at hand.

    Parameters
    ----------
    config : mapping, object with ``to_dict()``, or path to ``config.json``
    positions : int, or array
        As in `rope_tables`. For a config with ``mrope_section``, an array has a
        leading axis of 3, for time, height and width, which the result lacks.
    layer_type : str, optional
        Such as ``"sliding_attention"``. Needed when the layers' tables differ.
    dtype, like
        As in `rope_tables`.

    Returns
    -------
    cos, sin : arrays, shape (*positions.shape, rotary_dim / 2)
        If the model rotates only part of each head, give `rope` the argument
        ``rotary_dim=2 * cos.shape[-1]``.

    Examples
    --------
    >>> config = {"head_dim": 64, "rope_scaling": {"type": "linear", "factor": 4}}
    >>> cos, sin = pk.rope_tables_from_config(config, 4096)
    >>> cos.shape
    (4096, 32)
    """
    form, settings = _Form(dtype, like, positions), RopeConfig(config, layer_type)
    places = _read_positions(positions)
    frequencies, gain = scaled_ladder(settings, places.max(initial=0) + 1)
    axes = position_axes(settings, len(frequencies))
    if axes is None or is_int(positions):
        return form.tables(places[..., None] * frequencies, gain)
    if places.ndim < 2 or len(places) != 3:
        raise ValueError(
            "positions must be an int or have shape (3, ..., seq), for time, height "
            f"and width, because config has mrope_section; got shape {places.shape}"
        )
    return form.tables(np.moveaxis(places, 0, -1)[..., axes] * frequencies, gain)


class _Form:
    """The library, device and dtype in which tables are wanted."""

    def __init__(self, dtype: Any, like: Array | None, positions: Any) -> None:
        self.like = positions if like is None else like
        if like is None:
            self.library = find_library(positions) or NUMPY
        else:
            self.library = library_of("like", like)
        self.dtype = _float_name(dtype)
        if self.library.dtype(self.dtype, self.like) is None:
            raise TypeError(
                f"dtype must be one that {self.library.name} has on "
                f"{self.library.device(self.like)}, got {self.dtype}"
            )

    def tables(self, angles: Floats, gain: float = 1.0) -> tuple[Array, Array]:
        cos, sin = (
            (gain * wave(angles)).astype(numpy_dtype(self.dtype), order="C")
            for wave in (np.cos, np.sin)
        )
        place = self.library.from_host
        return place(cos, self.like), place(sin, self.like)


def _float_name(dtype: Any) -> str:
    if dtype is None:
        return "float32"
    try:
        name: str = np.dtype(dtype).name
    except TypeError:
        name = str(dtype).rpartition(".")[2]  # as in "torch.bfloat16"
    if name not in FLOATS:
        raise TypeError(f"dtype must be one of {list(FLOATS)}, got {dtype!r}")
    return name


def _check_base(base: object) -> float:
    value = number("base", base, "float64")
    if value <= 0:
        raise ValueError(f"base must be positive, got {value}")
    return value


def _check_dim(name: str, dim: object) -> int:
    size = integer(name, dim)
    if size < 0 or size % 2:
        raise ValueError(f"{name} must be even and not negative, got {size}")
    return size


def _as_list(dims: object) -> list[object]:
    if isinstance(dims, list | tuple) or (isinstance(dims, np.ndarray) and dims.ndim):
        return list(dims)
    raise TypeError(f"dims must be a list with one size for each axis, got {dims!r}")


def _read_positions(positions: Any) -> Floats:
    if not is_int(positions):
        return _read_numbers("positions", positions)
    if positions < 0:
        raise ValueError(f"positions, as a count, must be 0 or more, got {positions}")
    return np.arange(positions, dtype=np.float64)


def _read_numbers(name: str, value: Any) -> Floats:
    library = find_library(value)
    if library is None:
        array = as_numpy(name, value)
    else:
        value = library.accept(name, value)
        if getattr(value, "requires_grad", False):
            raise TypeError(
                f"{name} must be constant, got a tensor that requires a gradient; "
                "detach it, or compute cos and sin yourself to learn it"
            )
        try:
            array = library.to_host(value)
        except (RuntimeError, TypeError) as error:
            raise TypeError(
                f"{name} must have values that can be read, which a traced array has "
                "not; build tables outside the trace, and give rope the positions"
            ) from error
    if array.dtype.kind not in "iu" and dtype_name(array) not in FLOATS:
        raise TypeError(f"{name} must hold integers or floats, got {array.dtype}")
    numbers: Floats = array.astype(np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be finite, got NaN or infinity")
    return numbers
