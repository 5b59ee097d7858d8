"""The public builders of RoPE tables. Angles are computed on the host, in float64."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from portakern._arguments.scalars import integer, is_int, number
from portakern._contract.dtypes import FLOATS, Array, dtype_name
from portakern._libraries import find_library
from portakern._libraries.numpy import as_numpy
from portakern._tables.config import MAX_DIM, RopeConfig
from portakern._tables.form import Form, check_size
from portakern._tables.frequencies import Floats, ladder, scaled_ladder
from portakern._tables.loading import Config, brief, path_of
from portakern._tables.mrope import position_axes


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
    form = Form(dtype, like, positions)
    frequencies = ladder(_check_base(base), _check_dim("dim", dim))
    places = _read_positions(positions, len(frequencies))
    return form.tables(places[..., None], frequencies)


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
    form, base = Form(dtype, like, coords), _check_base(base)
    sizes = [_check_dim(f"dims[{i}]", dim) for i, dim in enumerate(_as_list(dims))]
    columns = _check_dim("the sum of dims", sum(sizes)) // 2
    places = _read_numbers("coords", coords, columns // max(len(sizes), 1))
    if not sizes or places.shape[-1:] != (len(sizes),):
        raise ValueError(
            f"coords must have shape (..., axes), with one of dims for each axis, "
            f"got shape {places.shape} and dims {brief(tuple(sizes))}"
        )
    frequencies = np.concatenate([ladder(base, dim) for dim in sizes])
    axes = np.repeat(np.arange(len(sizes)), np.array(sizes) // 2)
    return form.tables(places, frequencies, axes)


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
    What a config leaves out is taken from its ``model_type``. A guess, or a RoPE key
    that is not understood, gives a ``UserWarning``.

    Parameters
    ----------
    config : mapping, object with ``to_dict()``, or path to ``config.json``
    positions : int, or array
        As in `rope_tables`. For a model with M-RoPE, an array has a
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
    form, path = Form(dtype, like, positions), path_of(config)
    source = f"{path}: " if path else ""
    try:
        settings = RopeConfig(config, layer_type)
        # M-RoPE has up to three positions to a row.
        per_row = 1 if is_int(positions) else 3
        places = _read_positions(positions, settings.rotary_dim // 2 // per_row)
        frequencies, gain = scaled_ladder(settings, places.max(initial=0) + 1)
        shape = None if is_int(positions) else places.shape
        axes = position_axes(settings, len(frequencies), shape)
        places = places[..., None] if axes is None else np.moveaxis(places, 0, -1)
        tables = form.tables(places, frequencies, axes, gain)
    except ValueError as error:
        error.args = (f"{source}{error}",)
        raise
    for doubt in settings.doubts:
        warnings.warn(source + doubt, stacklevel=2)
    return tables


def _check_base(base: object) -> float:
    value = number("base", base, "float64")
    if value <= 0:
        raise ValueError(f"base must be positive, got {value}")
    if math.isinf(1 / value):
        raise ValueError(f"base must have a finite reciprocal, got {value}")
    return value


def _check_dim(name: str, dim: object) -> int:
    size = integer(name, dim)
    if size < 0 or size % 2:
        raise ValueError(f"{name} must be even and not negative, got {brief(size)}")
    if size > MAX_DIM:
        raise ValueError(f"{name} must be at most {MAX_DIM}, got {brief(size)}")
    return size


def _as_list(dims: object) -> list[object]:
    if isinstance(dims, list | tuple) or (isinstance(dims, np.ndarray) and dims.ndim):
        return list(dims)
    raise TypeError(
        f"dims must be a list with one size for each axis, got {brief(dims)}"
    )


def _read_positions(positions: Any, columns: int) -> Floats:
    if not is_int(positions):
        return _read_numbers("positions", positions, columns)
    if positions < 0:
        raise ValueError(
            f"positions, as a count, must be 0 or more, got {brief(int(positions))}"
        )
    check_size("positions", int(positions), columns)
    return np.arange(positions, dtype=np.float64)


def _read_numbers(name: str, value: Any, columns: int) -> Floats:
    """Read numbers that each fill at least so many entries of a table."""
    library = find_library(value)
    # A range, a broadcast view or a lazy array may be far larger than memory.
    if isinstance(value, range):
        check_size(name, (value.stop - value.start) // value.step, columns)
    if library is None:
        array = as_numpy(name, value)
    else:
        value = library.accept(name, value)
        sizes = (size for size in value.shape if isinstance(size, int))
        check_size(name, math.prod(sizes), columns)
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
