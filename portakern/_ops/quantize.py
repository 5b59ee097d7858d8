"""The public call that rounds keys or values to 8 bits."""

from math import nan
from typing import Any

from portakern._contract.dtypes import EIGHT_BITS, FLOATS, Array, acc_dtype, dtype_name
from portakern._libraries import library_of


def quantize(x: Array, dtype: Any = "int8") -> tuple[Array, Array]:
    """Round each row of the last axis to 8 bits, with a scale of its own.

    Parameters
    ----------
    x : array
        float16, bfloat16, float32 or float64.
    dtype : {"int8", "float8_e4m3fn"}
        A row's largest magnitude becomes 127, or 448.

    Returns
    -------
    values : array, shaped like `x`
        ``x / scale``, rounded to nearest. A row of zeros stays zeros.
    scale : float32 array, shape ``x.shape[:-1]``
        For `k_scale` or `v_scale`. It is NaN if the row is not finite.

    Examples
    --------
    >>> pk.quantize(np.array([[254.0, -3.2, 0.0]]))
    (array([[127,  -2,   0]], dtype=int8), array([2.], dtype=float32))
    """
    library = library_of("x", x)
    x, xp = library.accept("x", x), library.xp
    if dtype_name(x) not in FLOATS:
        raise TypeError(f"x must hold floats, got {dtype_name(x)}; cast it to float32")
    if dtype not in EIGHT_BITS:
        raise TypeError(f"dtype must be one of {list(EIGHT_BITS)}, got {dtype!r}")
    limit = EIGHT_BITS[dtype]
    with library.quietly():
        x = xp.astype(x, getattr(xp, acc_dtype(x)), copy=False)
        scale = xp.astype(xp.max(xp.abs(x), axis=-1) / limit, xp.float32)
        scale = xp.where(xp.isfinite(scale), scale, nan)
        column = scale[..., None]
        values = xp.clip(xp.where(column > 0, x / column, 0.0), -limit, limit)
        values = xp.round(values) if dtype == "int8" else values
        return xp.astype(values, library.dtype(dtype, x)), scale
