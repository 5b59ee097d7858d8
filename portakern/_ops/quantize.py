"""The public call that rounds keys or values to 8 bits."""

from typing import Any

from portakern._arguments.dtype_option import check_available, dtype_option
from portakern._arguments.limits import check_product
from portakern._contract.dtypes import EIGHT_BITS, FLOATS, Array, dtype_name
from portakern._libraries import library_of


def quantize(x: Array, dtype: Any = "int8") -> tuple[Array, Array]:
    """Round each row of the last axis to 8 bits, with a scale of its own.

    It has no gradient: asking for one raises `TypeError`.

    Parameters
    ----------
    x : array
        float16, bfloat16, float32 or float64, with at least one axis.
    dtype : {"int8", "float8_e4m3fn"}, or a library's dtype of that name
        A row's largest magnitude becomes 127, or 448. It is less if the scale is
        subnormal, and so is rounded up.

    Returns
    -------
    values : array, shaped like `x`
        ``x / scale``, rounded to nearest, with ties to even. Zeros where the scale
        is 0 or NaN.
    scale : float32 array, shape ``x.shape[:-1]``
        For `k_scale` or `v_scale`. It is 0 for a row of zeros, and NaN for one that
        is not finite, or too large for a float32 scale.

    Examples
    --------
    >>> pk.quantize(np.array([[254.0, -3.2, 0.0]]))
    (array([[127,  -2,   0]], dtype=int8), array([2.], dtype=float32))
    """
    library, dtype = library_of("x", x), dtype_option(dtype, EIGHT_BITS)
    if (results := library.call_on_views(quantize, (x, dtype), {})) is None:
        x = library.accept("x", x)
        if dtype_name(x) not in FLOATS:
            raise TypeError(
                "x must be float16, bfloat16, float32 or float64, "
                f"got {dtype_name(x)}; cast it to float32"
            )
        if x.ndim == 0:
            raise ValueError("x must have shape (..., dim), got (); give it an axis")
        check_product("x", "elements", *x.shape)
        check_available(dtype, library, x)
        results = library.quantize(x, dtype)
    values, scale = results
    return values, scale
